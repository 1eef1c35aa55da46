// Browsers have `navigator.clipboard` only on HTTPS and localhost. Copying a selection works everywhere.
for (const button of document.querySelectorAll("button.copy")) {
  button.hidden = false;
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.nextElementSibling);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
