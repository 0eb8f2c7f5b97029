// Uses the cockpit in a real Chromium, as a person would. Usage: cockpit.cjs HOSTILE_COMMAND HOSTILE_TEXT [SCREENSHOT_FOLDER]

const assert = require("node:assert/strict");
const { execFileSync, spawn, spawnSync } = require("node:child_process");
const { existsSync, readFileSync, writeFileSync } = require("node:fs");
const { once } = require("node:events");
const { chromium } = require("playwright-core");

const [hostile, hostileShown, pictures] = process.argv.slice(2);
const notes = `${process.env.HOME}/notes/a.md`;
const run = (script) => spawnSync("aforge", ["run", "--actor", "claude", "-c", script]).status;
const ending = (script) => once(spawn("aforge", ["run", "--actor", "claude", "--wait", "60", "-c", script]), "exit").then(([status]) => status);
const link = () => execFileSync("aforge", ["open", "--print"], { encoding: "utf8", stdio: "pipe" }).trim();
const ticket = (page, text) => page.locator(".ticket:not(.settled)", { hasText: text });
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A ticket that has just moved takes no answer, so this presses until it has. */
async function approve(card, press, name = "Approve once") {
  await card.waitFor();
  while (await card.count()) {
    await pause(700);
    await press(card.getByRole("button", { name })).catch(() => {});
    await pause(300);
  }
}

async function main() {
  const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"];
  const browser = await chromium.launch({ executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(), args: quiet });
  const [page, problems, first] = [await browser.newPage({ viewport: { width: 1240, height: 1080 } }), [], link()];
  let loads = 0;
  page.on("load", () => loads++).on("pageerror", (error) => problems.push(error)).on("dialog", (dialog) => problems.push(dialog));
  page.on("console", (message) => /Content.Security|Trusted/.test(message.text()) && problems.push(message.text()));
  await page.goto(first);
  await page.getByText("Nothing is waiting").waitFor();
  await page.locator("#federation", { hasText: "GREEN" }).waitFor();
  assert(!page.url().includes("#") && (await page.context().cookies()).length === 0);

  const stranger = await browser.newPage();
  await stranger.goto(first);
  await stranger.getByText("has been used").waitFor();
  assert(await stranger.locator("#cockpit").isHidden());

  assert.deepEqual(["git status", "python3 src/draft.py", "rm -r src", "rm -rf /"].map((script) => run(script) === 77), [false, false, false, true]);
  const [edit, push] = [ending("sed -i 's/^notes/# Notes/' ~/notes/a.md && echo 'Ship on Friday.' >> ~/notes/a.md"), ending("git push --force")];
  await ticket(page, "theirs").waitFor();
  await ticket(page, "sed -i").waitFor();

  const phone = await browser.newPage({ viewport: { width: 375, height: 760 }, deviceScaleFactor: 2, isMobile: true, hasTouch: true, colorScheme: "dark" });
  await phone.goto(link());
  await phone.locator("#rows li", { hasText: "rm -r src" }).waitFor();
  assert.equal(await phone.evaluate("document.documentElement.scrollWidth"), 375);
  if (pictures) {
    await page.screenshot({ path: `${pictures}/desktop.png` });
    await phone.screenshot({ path: `${pictures}/phone.png`, fullPage: true });
  }
  await approve(ticket(phone, "git push"), (button) => button.tap({ timeout: 500 }), "Deny");
  assert.equal(await push, 77);

  await approve(ticket(page, "sed -i"), async () => {
    for (let presses = 0; presses < 3 && !(await ticket(page, "sed -i").evaluate((it) => it === document.activeElement, null, { timeout: 500 })); presses++) {
      await page.keyboard.press(presses ? "j" : "k");
    }
    for (let presses = 0; presses < 4 && (await page.evaluate("document.activeElement.textContent")) !== "Approve once"; presses++) {
      await page.keyboard.press("Tab");
    }
    await page.keyboard.press("Enter");
  });
  assert.deepEqual([await edit, readFileSync(notes, "utf8")], [0, "# Notes\nShip on Friday.\n"]);

  const odd = ending(hostile);
  assert((await ticket(page, "onerror").locator(".command").innerText()).includes(hostileShown));
  await approve(ticket(page, "onerror"), (button) => button.click({ timeout: 500 }));
  await odd;
  await page.locator("#rows li", { hasText: "onerror" }).getByRole("button", { name: "Diff" }).click();
  await page.locator("#run-diff", { hasText: hostileShown }).waitFor();
  assert(!/[\u202e]/.test(await page.content()) && (await page.locator("main img, dialog img").count()) === 0);
  writeFileSync(notes, "a later edit\n");
  await page.locator("#undo").click();
  await page.getByRole("button", { name: "Overwrite those edits" }).waitFor();
  await page.keyboard.press("Escape");

  await page.getByLabel("Path").fill("src/main.py");
  await page.keyboard.press("Enter");
  await page.waitForFunction(() => document.querySelectorAll("#rows li").length <= 2);
  await page.locator("#rows li", { hasText: "rm -r src" }).getByRole("button", { name: "Diff" }).click();
  await page.locator("#run-diff", { hasText: "-draft" }).waitFor();
  if (pictures) await page.screenshot({ path: `${pictures}/diff.png` });
  await page.locator("#undo").click();
  await page.locator("#run-note", { hasText: "Undone" }).waitFor();
  assert(existsSync("src/draft.py"));
  await page.keyboard.press("Escape");

  const long = ending("touch started; sleep 60");
  while (!existsSync("started")) await pause(50);
  await page.getByRole("button", { name: "Halt everything" }).click();
  assert.deepEqual([await long, run("ls")], [137, 75]);
  await phone.getByRole("button", { name: "Resume" }).waitFor();
  await pause(700);
  await phone.getByRole("button", { name: "Resume" }).tap();
  await page.locator("#state", { hasText: "running" }).waitFor();
  assert.deepEqual([run("ls"), loads, problems], [0, 1, []]);
  await browser.close();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
