// Makes a person's slips in the cockpit, in a real Chromium. Usage: slips.cjs SERVER_PROCESS_ID

const assert = require("node:assert/strict");
const { execFileSync, spawnSync } = require("node:child_process");
const { readFileSync, writeFileSync } = require("node:fs");
const { chromium } = require("playwright-core");

const server = Number(process.argv[2]);
const aforge = (words, input) => spawnSync("aforge", words, { encoding: "utf8", input });
const run = (script) => aforge(["run", "--actor", "claude", "-c", script]).status;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const press = (scope, name) => scope.getByRole("button", { name, exact: true });
const row = (page, text) => page.locator("#rows li", { hasText: text });

/** The second click comes once the first has been answered, as a slow double click's does. */
const doubleClick = (button) => button.dblclick({ delay: 200 });

async function filter(page, label, value) {
  await page.evaluate(() => document.getElementById("filters").reset());
  await (label === "Verdict" ? page.getByLabel(label).selectOption(value) : page.getByLabel(label).fill(value));
  await press(page, "Filter").click();
}

async function haltAndUndo(page) {
  await doubleClick(page.locator("#halt"));
  await pause(1000);
  assert.equal(run("ls"), 75);
  await press(page, "Resume").click();
  await page.locator("#state", { hasText: "running" }).waitFor();

  run("echo agent > README.md");
  writeFileSync("README.md", "mine\n");
  await press(row(page, "echo agent"), "Diff").click();
  await doubleClick(page.locator("#undo"));
  await page.locator("#undo", { hasText: "Overwrite" }).waitFor();
  await pause(1000);
  assert.equal(readFileSync("README.md", "utf8"), "mine\n");
  writeFileSync("README.md", "mine, and more\n");
  await page.locator("#undo").click();
  await page.locator("#run-note", { hasText: "more has changed" }).waitFor();
  assert.equal(readFileSync("README.md", "utf8"), "mine, and more\n");
  await page.locator("#undo:enabled").waitFor();
  await pause(700);
  await page.locator("#undo").click();
  await page.locator("#run-note", { hasText: "Undone" }).waitFor();
  assert.equal(readFileSync("README.md", "utf8"), "readme\n");
  await page.keyboard.press("Escape");
  await row(page, "echo agent").getByText("undone", { exact: true }).waitFor();
}

async function denyAsTheListMoves(page) {
  run("cargo publish");
  const card = page.locator(".ticket", { hasText: "cargo publish" });
  await card.waitFor();
  // The click comes in the same instant as the next ticket.
  const clicked = card.evaluate((article) => new Promise((resolve) => {
    new MutationObserver(() => resolve(article.querySelector("button").click())).observe(article.parentNode, { childList: true });
  }));
  await pause(200);
  run("npm publish");
  await clicked;
  await card.getByText("has just moved").waitFor();
  const waiting = aforge(["holds", "--json"]).stdout.trim().split("\n");
  assert.equal(waiting.length, 2);
  for (const ticket of waiting) aforge(["approve", JSON.parse(ticket).id]);
}

async function editsAndJobs(page) {
  const call = { session_id: "s", cwd: process.cwd(), tool_name: "Write", tool_input: { file_path: "written.txt", content: "by tool" } };
  aforge(["hook", "claude"], JSON.stringify(call));
  writeFileSync("written.txt", "by tool");
  await press(row(page, "written.txt"), "Diff").click();
  await page.locator("#run-diff", { hasText: "+by tool" }).waitFor();
  await page.keyboard.press("Escape");

  run("(until test -e go; do sleep 0.05; done; rm src/main.py) &");
  writeFileSync("go", "");
  await press(row(page, "until test"), "Job's diff").click();
  await page.locator("#run-diff", { hasText: "src/main.py" }).waitFor();
  await page.keyboard.press("Escape");
}

async function listAndFilters(page) {
  await doubleClick(page.locator("#older"));
  await row(page, "echo 0").waitFor();
  run("echo afterwards");
  await row(page, "echo afterwards").waitFor();
  assert.equal(await row(page, "echo 0").count(), 1);

  run("rm ~/notes/a.md");
  aforge(["deny", JSON.parse(aforge(["holds", "--json"]).stdout.split("\n")[0]).id]);
  await filter(page, "Verdict", "deny");
  await page.waitForFunction(() => document.querySelectorAll("#rows li").length === 1);
  await row(page, "ticket").waitFor();
  await filter(page, "Text", "AFTERWARDS");
  await row(page, "echo afterwards").waitFor();
  await page.locator("#charted", { hasText: "in 1 row" }).waitFor();
  await page.reload();
  await row(page, "echo afterwards").waitFor();
  assert.deepEqual([await page.locator("#rows li").count(), await page.locator("#words").innerText()], [1, "ran\n1"]);
  await filter(page, "Since", await page.evaluate(() => new Date(Date.now() - 600000).toLocaleString("sv")));
  await row(page, "echo afterwards").waitFor();
}

async function main() {
  const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"];
  const browser = await chromium.launch({ executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(), args: quiet });
  const page = await browser.newPage({ timezoneId: "Pacific/Kiritimati" });
  const link = aforge(["open", "--print"]).stdout.trim();
  await page.goto(link);
  await page.getByText("Nothing is waiting").waitFor();
  await haltAndUndo(page);
  await denyAsTheListMoves(page);
  await editsAndJobs(page);
  await listAndFilters(page);

  process.kill(server, "SIGSTOP");
  await page.locator("#state", { hasText: "not connected" }).waitFor().finally(() => process.kill(server, "SIGCONT"));
  await page.locator("#state", { hasText: "running" }).waitFor();
  await page.context().setOffline(true);
  await press(page, "Halt everything").click();
  await page.locator("#problem", { hasText: "cannot be reached" }).waitFor();
  await page.context().setOffline(false);
  await page.locator("#problem").waitFor({ state: "hidden" });
  await page.setViewportSize({ width: 320, height: 640 });
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), 320);

  await page.goto(link);
  await page.getByText("has been used").waitFor();
  await press(page, "Sign out").click();
  await page.getByLabel("Key").fill("ключ");
  await press(page, "Sign in").click();
  await page.getByText("not a key").waitFor();
  await browser.close();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
