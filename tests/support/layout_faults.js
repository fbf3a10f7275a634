// Lists what a reader of the open page could not read. Playwright evaluates it.
() => {
  const faults = [], page = document.documentElement;
  if (page.scrollWidth > page.clientWidth) faults.push("the page is wider than the window");
  for (const svg of document.querySelectorAll("svg")) {
    const labels = [...svg.querySelectorAll("text")]
      .map(e => [e.textContent, e.getBoundingClientRect()]).filter(([, box]) => box.width);
    labels.forEach(([text, a], n) => labels.slice(n + 1).forEach(([other, b]) => {
      if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
        faults.push(`${text} overlaps ${other}`);
    }));
  }
  for (const e of document.querySelectorAll("tbody :is(th, td, a, small), dd"))
    if (e.clientWidth && e.scrollWidth > e.clientWidth + 1) faults.push(`${e.textContent} is cut`);
  for (const e of document.querySelectorAll("tbody :is(th, td)"))
    if (e.textContent.trim() && !e.checkVisibility()) faults.push(`${e.textContent} is hidden`);
  return faults;
}
