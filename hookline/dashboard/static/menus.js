// Drop-down menus. Each is a <details class="menu"> that closes on a click elsewhere, or on Escape.

import { el } from "./dom.js";

const openMenus = () => document.querySelectorAll("details.menu[open]");

export function startMenus() {
  addEventListener("pointerdown", ({ target }) => {
    for (const menu of openMenus()) if (!menu.contains(target)) menu.open = false;
  });
  addEventListener("keydown", ({ key }) => {
    for (const menu of key === "Escape" ? openMenus() : []) {
      menu.open = false;
      menu.firstElementChild.focus();
    }
  });
}

export const choice = (type, title, checked, onchange) =>
  el(
    "label",
    { title },
    el("input", { type, checked, onchange, "data-focus": title }),
    el("span", {}, title),
  );
