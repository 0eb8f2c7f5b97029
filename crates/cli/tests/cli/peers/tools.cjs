// Uses the page at /tools as a person would. Its arguments are the server's address, a key and, if wanted, a folder for a picture.
const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const [url, key, pictures] = process.argv.slice(2);

async function main() {
  const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"];
  const browser = await chromium.launch({ executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(), args: quiet });
  const [page, problems] = [await browser.newPage(), []];
  page.on("pageerror", (error) => problems.push(error));
  const open = async (name) => {
    await page.getByLabel("Find").fill(name);
    const entry = page.locator("details", { has: page.getByText(name, { exact: true }) });
    await entry.locator("summary").click();
    return entry;
  };
  await page.goto(`${url}/tools`);
  await page.locator("details").first().waitFor();
  await page.getByLabel("Key").fill(key);

  await (await open("odd__delete_all")).locator(".default", { hasText: "HOLD_888" }).waitFor();
  const shell = await open("shell");
  await shell.locator("pre", { hasText: "timeout_seconds" }).waitFor();
  await shell.getByLabel("Arguments").fill('{"command": "rm README.md"}');
  await shell.getByRole("button", { name: "Dry run" }).click();
  await shell.locator(".ruling", { hasText: "PROVISIONAL" }).waitFor();
  if (pictures) await page.screenshot({ path: `${pictures}/tools.png` });
  assert.deepEqual(problems, []);
  await browser.close();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
