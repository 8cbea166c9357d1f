// Regenerates a session's last answer in the page, and saves the log with the page's own menu.
//
//     node export.js URL FILE

import { launchBrowser } from "./harness.js";

const [url, file] = process.argv.slice(2);
const browser = await launchBrowser();
try {
  const page = await browser.newPage();
  await page.goto(url);
  await page.getByRole("button", { name: "Regenerate" }).last().click();
  await page.getByRole("button", { name: "Earlier versions" }).waitFor();
  await page.locator(".turn-end").waitFor();
  await page.getByRole("button", { name: "Session actions" }).click();
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    page.click("#export-jsonl"),
  ]);
  await download.saveAs(file);
} finally {
  await browser.close();
}
