// The optional refresh of the list of held locks.
"use strict";
(() => {
    const control = document.getElementById("lock-refresh");
    if (!control) return;
    const list = document.getElementById("changelist-form");
    const checkbox = control.querySelector("input");
    const status = control.querySelector("[role=status]");
    const key = "django_locking.refresh";

    async function refresh() {
        const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        // An error page or the login page has no list, and throws here.
        const fresh = page.getElementById(list.id).childNodes;
        // Leave the list alone while someone copies from it or tabs through its pages.
        const focused = list.contains(document.activeElement) ? document.activeElement : null;
        const selection = getSelection();
        if ((focused && !focused.id) || (!selection.isCollapsed && selection.containsNode(list, true))) return;
        const opened = [...list.querySelectorAll("details[open] > summary")];
        list.replaceChildren(...fresh);
        for (const { id } of opened) document.getElementById(id)?.parentElement.setAttribute("open", "");
        if (focused) document.getElementById(focused.id)?.focus({ preventScroll: true });
    }

    async function tick() {
        if (checkbox.checked && !document.hidden) {
            status.textContent = await refresh().then(() => "", () => status.dataset.failed);
        }
        setTimeout(tick, 5000);
    }

    checkbox.checked = sessionStorage.getItem(key) === "true";
    checkbox.addEventListener("change", () => sessionStorage.setItem(key, checkbox.checked));
    control.hidden = false;
    setTimeout(tick, 5000);
})();
