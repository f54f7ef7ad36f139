// Draws the `screen` that the kernel sends, and sends back one message for each action.
// screen.py defines both. Only the fields named `...Html` are markup, and the kernel escapes them.

// The usual double-click interval. A second click within it would label a row that nobody has read.
const DOUBLE_CLICK_MS = 500;
const SLOW_REPLY_MS = 1500;
const MAX_MATCH_COUNT = 8;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function render({ model, el }) {
  // While an action awaits its reply, no other is sent, since its row is not on screen yet.
  let isPending = false;
  let slowReplyTimer;
  let lastClickTime = -Infinity;
  let matches = [];
  let matchIndex = 0;
  let sentTexts = [];

  const getScreen = () => model.get("screen");
  const getClasses = (column) => model.get("columns")[column].classes;
  const hasOneClassColumn = model.get("columns").length === 1 && getClasses(0) !== null;
  const inputs = model.get("columns").map(({ name, classes }, _, all) =>
    createElement("input", {
      ariaLabel: all.length > 1 ? name : "Correct label",
      placeholder: all.length > 1 ? "unchanged" : classes ? "Type to search or add a class" : "Type a number",
      autocomplete: "off",
      spellcheck: false,
      oninput: () => drawMatches(),
    }),
  );
  const fields = inputs.map((input, column) =>
    createElement("label", {}, inputs.length > 1 ? model.get("columns")[column].name : "", input),
  );
  const undoButton = createButton(() => sendAction("undo"), "←", "Undo");
  const skipButton = createButton(() => sendAction("skip"), "→", "Skip");
  const saveButton = createButton(saveInputs, "", "Save");
  const [matchList, choices, question, row, status, notice] = [
    "matches", "choices", "question", "row", "status", "notice",
  ].map((className) => createElement("div", { className }));
  const alert = createElement("div", { className: "alert", role: "alert" });
  const toolbar = createElement("div", { className: "toolbar" }, undoButton, skipButton, ...fields, saveButton);
  // The controls come first, so that rows of different heights do not move them.
  const root = createElement(
    "div",
    { className: "skinfluence-review tex2jax_ignore mathjax_ignore", tabIndex: -1 },
    toolbar, matchList, choices, alert, question, row, status, notice,
  );
  // Jupyter's shortcut registry skips events from inside an element with this attribute.
  root.dataset.lmSuppressShortcuts = "true";
  el.append(root);

  function createButton(action, key, ...children) {
    const keyHint = key ? createElement("kbd", { ariaHidden: "true" }, key) : "";
    const button = createElement("button", { type: "button" }, keyHint, ...children);
    button.onclick = (event) => {
      const isDoubleClick = event.detail > 0 && event.timeStamp - lastClickTime < DOUBLE_CLICK_MS;
      if (!isDoubleClick) {
        lastClickTime = event.timeStamp;
        action();
      }
      inputs[0].focus({ preventScroll: true });
    };
    return button;
  }

  function sendAction(action, values) {
    const { step, position, canUndo, isReplaced } = getScreen();
    const isPossible = action === "undo" ? canUndo : position !== null;
    if (isPending || isReplaced || !isPossible) return;
    isPending = true;
    root.classList.add("pending");
    slowReplyTimer = setTimeout(() => {
      alert.textContent =
        "Not saved yet: the kernel is busy or has stopped. Further input is ignored until it replies. " +
        "If it has stopped, run the cell again.";
    }, SLOW_REPLY_MS);
    // What is typed from now on is for the next row, so no part of it may be cleared later.
    sentTexts = inputs.map((input) => input.value);
    setInputs([]);
    model.send({ action, step, position, values });
  }

  function saveInputs() {
    const typedValues = inputs.map((input) => input.value.trim() || null);
    if (!matches.length) sendAction("label", typedValues);
    else if (matchIndex >= 0) sendAction("label", [matches[matchIndex].value]);
  }

  function setInputs(texts) {
    inputs.forEach((input, column) => (input.value = texts[column] ?? ""));
    drawMatches();
  }

  // Exact matches come first, then prefixes, then any others, and last the text as a new class.
  function findMatches(text) {
    const query = text.toLowerCase();
    const getRank = (name) => (name === text ? 0 : name.toLowerCase().startsWith(query) ? 1 : 2);
    const found = getClasses(0)
      .map((name, value) => ({ name, value }))
      .filter(({ name }) => name.toLowerCase().includes(query))
      .sort((a, b) => getRank(a.name) - getRank(b.name) || a.name.length - b.name.length)
      .slice(0, MAX_MATCH_COUNT);
    const isNew = !getClasses(0).includes(text);
    return isNew ? [...found, { name: `Add the new class “${text}”`, value: text }] : found;
  }

  // Without an `index`, Enter must not add a class by a typo, or take the number 7 for 17.
  function drawMatches(index) {
    const text = inputs[0].value.trim();
    matches = hasOneClassColumn && text ? findMatches(text) : [];
    const isSafe = typeof matches[0]?.value === "number" && (isNaN(text) || matches[0].name === text);
    matchIndex = index === undefined ? (isSafe ? 0 : -1) : Math.max(0, Math.min(index, matches.length - 1));
    matchList.replaceChildren(
      ...matches.map(({ name, value }, k) => {
        const keyHint = k === matchIndex ? "Enter" : k === matchIndex + 1 && "↓";
        const button = createButton(() => sendAction("label", [value]), keyHint, name);
        button.classList.toggle("selected", k === matchIndex);
        return button;
      }),
    );
    choices.hidden = matches.length > 0;
  }

  function drawScreen() {
    const screen = getScreen();
    isPending = false;
    clearTimeout(slowReplyTimer);
    root.classList.remove("pending");
    root.classList.toggle("replaced", screen.isReplaced);
    // After an error, the row stays, and so does the text that needs a correction.
    if (screen.error) setInputs(sentTexts);
    sentTexts = [];
    drawMatches();
    undoButton.disabled = screen.isReplaced || !screen.canUndo;
    skipButton.disabled = saveButton.disabled = screen.isReplaced || screen.position === null;
    choices.replaceChildren(
      ...screen.choices.map(({ verb, text, key, isSuggested, values }) => {
        const keyHint = verb === "Keep" ? (key ? `${key} or Enter` : "Enter") : key;
        const caption = createElement("small", {}, verb);
        const name = createElement("span", { dir: "auto" }, text);
        const button = createButton(() => sendAction("label", values), keyHint, caption, " ", name);
        button.className = verb === "Keep" ? "given" : isSuggested ? "suggested" : "";
        button.disabled = screen.isReplaced;
        return button;
      }),
    );
    alert.textContent = screen.error;
    question.innerHTML = screen.questionHtml;
    row.innerHTML = screen.rowHtml;
    status.textContent = screen.status;
    notice.textContent = screen.notice;
  }

  // Return the function that `key` stands for, or undefined if it is ordinary typing.
  function getKeyAction(key) {
    const isEmpty = inputs.every((input) => input.value === "");
    if (key === "Enter") return saveInputs;
    if (key === "Escape") return () => setInputs([]);
    if (key === "ArrowDown") return () => drawMatches(matchIndex + 1);
    if (key === "ArrowUp") return () => drawMatches(matchIndex - 1);
    if (!isEmpty) return undefined;
    if (key === "ArrowLeft") return () => sendAction("undo");
    if (key === "ArrowRight") return () => sendAction("skip");
    const choice = getScreen().choices.find((candidate) => candidate.key === key);
    return choice && (() => sendAction("label", choice.values));
  }

  root.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    // Shift+Enter is typed by habit, to run a cell.
    if (event.shiftKey && event.key === "Enter") return event.preventDefault();
    const isOnButton = event.target.tagName === "BUTTON";
    if (isOnButton && (event.key === "Enter" || event.key === " ")) return;
    const action = getKeyAction(event.key);
    if (action) event.preventDefault();
    if (action && !event.repeat) action();
    if (!inputs.includes(event.target) && event.key.length === 1) inputs[0].focus();
  });

  model.on("change:screen", drawScreen);
  drawScreen();
  return () => {
    clearTimeout(slowReplyTimer);
    model.off("change:screen", drawScreen);
  };
}

export default { render };
