// Light or dark. It is the reader's taste and no part of a view, so it is kept out of the URL.

import { byId } from "./dom.js";

const KEY = "hookline-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const other = (theme) => (theme === "dark" ? "light" : "dark");
const usual = () => (system.matches ? "dark" : "light");

function storage() {
  try {
    return localStorage;
  } catch {
    return null; // the browser forbids it, so a choice lasts until the page is closed
  }
}

function apply(theme) {
  root.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

export function startTheme() {
  const follow = () => apply(storage()?.getItem(KEY) ?? usual());
  follow();
  system.addEventListener("change", follow);
  byId("theme").addEventListener("click", () => {
    apply(other(root.dataset.theme));
    if (root.dataset.theme === usual()) storage()?.removeItem(KEY);
    else storage()?.setItem(KEY, root.dataset.theme);
  });
}
