// The page's controls. Without them, everything is shown.
const chosen = document.getElementById("class");
const show = () => {
  for (const section of document.querySelectorAll("[data-class]"))
    section.hidden = chosen.value !== "" && chosen.value !== section.dataset.class;
  for (const box of document.querySelectorAll("[data-shows]"))
    for (const each of document.getElementsByClassName(box.dataset.shows)) each.classList.toggle("off", !box.checked);
};
addEventListener("change", show);
addEventListener("pageshow", show);
addEventListener("click", ({ target }) => {
  target.closest(".scene")?.classList.toggle("large");
  const link = target.closest("[data-picks]");
  if (link) {
    chosen.value = link.dataset.picks;
    show();
  }
});
