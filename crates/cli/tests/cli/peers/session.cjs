// Reviews the session `night` in a real Chromium, undoes its parts, and gives and withdraws permissions.

const assert = require("node:assert/strict");
const { execFileSync, spawnSync } = require("node:child_process");
const { existsSync, readFileSync } = require("node:fs");
const { chromium } = require("playwright-core");

const aforge = (words) => spawnSync("aforge", words, { encoding: "utf8" });
const run = (script, ...flags) => aforge(["run", "--actor", "claude", ...flags, "-c", script]).status;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();
const row = (page, text) => page.locator("#rows li", { hasText: text });

async function confirmUndo(page, words = "Undone") {
  await page.locator("#undo").click();
  await page.locator("#run-note", { hasText: words }).waitFor();
  const note = await page.locator("#run-note").innerText();
  await press(page, "Close");
  return note;
}

async function fitsNarrow(page) {
  await page.setViewportSize({ width: 320, height: 640 });
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), 320);
  await page.setViewportSize({ width: 1240, height: 700 });
}

async function reviewAndUndo(page) {
  assert.equal(await row(page, "rm -r src").locator(".badge").innerText(), "deleted");
  await page.getByRole("link", { name: "claude in project" }).click();
  await page.locator("#review", { hasText: "+tidy" }).waitFor();
  await page.reload();
  await page.locator("#review", { hasText: "+tidy" }).waitFor();
  const titles = ["Cannot be undone", "Deleted", "Files that run later", "Commits and pushes", "Held or denied", "Failed"];
  assert.deepEqual(await page.locator(".finding h3").allInnerTexts(), titles);
  await page.locator(".finding .output", { hasText: "the tests fail" }).waitFor();
  await fitsNarrow(page);

  run("true", "--session", "night");
  await page.locator("#newer").click();
  await page.locator(".heading", { hasText: "6 runs" }).waitFor();

  await press(page, "Undo src/draft.py");
  await page.locator("#run-diff", { hasText: "-draft" }).waitFor();
  await page.reload();
  await confirmUndo(page);
  assert(existsSync("src/draft.py") && !existsSync("src/main.py"));

  await press(page.locator(".turn", { hasText: "Tidy up" }), "Undo turn");
  await confirmUndo(page);
  assert(readFileSync("README.md", "utf8") === "readme\n" && existsSync("src/main.py") && existsSync("Makefile"));
  await page.locator(".turn", { hasText: "Tidy up" }).getByText("undone").waitFor();

  await press(page, "Undo session");
  await page.locator("#undo", { hasText: "only the local changes" }).waitFor();
  assert.match(await confirmUndo(page, "Undone on this machine"), /cannot take this back: `git push -q` pushed/);
  assert(!existsSync("Makefile"));
  await page.getByText("no changes left").waitFor();
  await page.getByRole("link", { name: "Activity" }).click();
}

async function largeDiffs(page) {
  run("mkdir many && for n in $(seq 450); do echo $n > many/$n.txt; done; seq 60000 > a-long.txt");
  await press(row(page, "mkdir many"), "Diff");
  await press(page, "Show this large diff");
  await page.locator("#run-diff").getByText("+1999", { exact: true }).waitFor();
  await page.getByRole("button", { name: "lines left" }).click();
  await page.locator("#run-diff").getByText("+3999", { exact: true }).waitFor();
  await page.getByRole("button", { name: "251 files left" }).click();
  await page.getByRole("button", { name: "51 files left" }).filter({ hasNotText: "251" }).click();
  await page.locator("#run-diff").getByText("many/99.txt").waitFor();
  await press(page, "Close");
}

async function omissionsAndProjects(page) {
  execFileSync("bash", ["-c", "git init -q ~/second && mkdir target && echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG && echo target >> .git/info/exclude && head -c 200M /dev/zero > target/big && sleep 1"]);
  run("rm -r target link");
  await press(row(page, "rm -r target"), "Diff");
  const warning = aforge(["undo", "--dry-run"]).stdout.match(/leave (.*)/)?.[1];
  assert(warning && (await confirmUndo(page)).includes(warning), warning);

  run("echo elsewhere", "--cwd", `${process.env.HOME}/second`);
  await row(page, "echo elsewhere").getByText("second · claude").waitFor();
  await row(page, "mkdir many").getByText("project · claude").waitFor();
}

async function keyboard(page) {
  const diff = row(page, "mkdir many").getByRole("button");
  await diff.focus();
  run("echo moves the list");
  await row(page, "moves the list").waitFor();
  assert(await diff.evaluate((it) => it === document.activeElement));
  await page.locator("#rows button").last().focus();
  for (let presses = 0; presses < 20; presses++) {
    await page.keyboard.press("Shift+Tab");
    const isCovered = await page.evaluate(() => {
      const [focused, header] = [document.activeElement, document.querySelector("header")];
      return focused.closest("main") && focused.getBoundingClientRect().bottom < header.getBoundingClientRect().bottom;
    });
    assert(!isCovered);
  }
}

async function permissions(page) {
  for (const [name, lasts] of [["For an hour", "until"], ["Always", "always"]]) {
    const script = `echo ${lasts} >> ~/notes/a.md`;
    assert.equal(run(script), 75);
    const card = page.locator(".ticket", { hasText: script });
    await card.waitFor();
    assert((await page.evaluate("window.notified")).includes(script));
    await pause(700);
    await press(card, name);
    await card.waitFor({ state: "detached" });
    assert.deepEqual([run(script), run(script)], [0, 0]);

    await page.getByRole("link", { name: "Permissions" }).click();
    const lease = page.locator(".lease", { hasText: script });
    await lease.locator(".badge", { hasText: lasts }).waitFor();
    await fitsNarrow(page);
    await pause(700);
    await press(lease, "Withdraw");
    await page.getByText("There are none").waitFor();
    assert.equal(aforge(["leases", "--json"]).stdout, "");
  }
}

async function main() {
  const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"];
  const browser = await chromium.launch({ executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(), args: quiet });
  const [page, problems] = [await browser.newPage({ permissions: ["notifications"] }), []];
  page.on("pageerror", (error) => problems.push(error));
  await page.addInitScript(() => {
    window.notified = [];
    window.Notification = new Proxy(Notification, { construct: (Real, [title, options]) => (window.notified.push(options.body), new Real(title, options)) });
  });
  await page.goto(aforge(["open", "--print"]).stdout.trim());
  for (const part of [reviewAndUndo, largeDiffs, omissionsAndProjects, keyboard, permissions]) await part(page);
  assert.deepEqual(problems, []);
  await browser.close();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
