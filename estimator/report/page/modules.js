// Where the GPU's time goes, as a tree of modules with their operators for leaves.

function moduleTree(detail) {
  const node = (name) => ({ name, us: [0, 0, 0], children: new Map() });
  const root = node("");
  const paths = detail.modules.map((name) => (name === "" ? ["(outside modules)"] : name.split(".")));
  for (const kernel of detail.kernels) {
    const path = PHASES[kernel.phase] === "optimizer" ? ["(optimizer)"] : paths[kernel.module];
    let at = root;
    root.us[kernel.phase] += kernel.busy;
    for (const name of [...path, detail.operators[kernel.operator].name]) {
      if (!at.children.has(name)) at.children.set(name, node(name));
      at = at.children.get(name);
      at.us[kernel.phase] += kernel.busy;
    }
  }
  return root;
}

// Largest first, but numbered layers keep their order.
function childrenOf(node) {
  let children = [...node.children.values()];
  const operators = children.filter((child) => child.children.size === 0);
  if (operators.length > 1 && operators.length < children.length) {
    const us = PHASES.map((_, phase) => sum(operators.map((operator) => operator.us[phase])));
    const own = { name: "(its own operators)", us, children: new Map(operators.entries()) };
    children = [...children.filter((child) => child.children.size > 0), own];
  }
  const numbered = children.every((child) => /^\d+$/.test(child.name));
  return children.sort((a, b) => (numbered ? a.name - b.name : sum(b.us) - sum(a.us)));
}

// Rows are made as they are opened: a large model has thousands.
function moduleRow(node, depth, total) {
  const cells = [
    html("span", { style: `padding-left:${14 * depth}px`, title: node.name }, node.name),
    html("span", {}, timeText(sum(node.us) / 1000)),
    html("span", { class: "soft" }, percentText(sum(node.us) / total)),
    bar(node.us, total),
  ];
  if (node.children.size === 0) return html("div", { class: "module soft" }, cells);
  const row = html("details", {}, html("summary", { class: "module" }, cells));
  const expand = () => {
    if (row.children.length === 1) fill(row, {}, childrenOf(node).map((child) => moduleRow(child, depth + 1, total)));
  };
  row.addEventListener("toggle", expand);
  if (sum(node.us) > total / 3 && childrenOf(node).length <= 16) {
    expand();
    row.open = true;
  }
  return row;
}

function modulesCard(detail) {
  const root = moduleTree(detail);
  const rows = childrenOf(root).map((child) => moduleRow(child, 0, sum(root.us) || 1));
  const caption = "GPU time in a step, on all streams, which may overlap. Open a module for its parts and operators.";
  return card("modules", "Modules", caption, html("div", { class: "tall" }, rows), legend(PHASES));
}

function sharesCard(id, title, caption, shares) {
  const rows = table(shares, [
    ["", (share) => breakingAtDots(share.name), "name"],
    ["calls", (share) => share.calls.toLocaleString("en")],
    ["time", (share) => timeText(share.ms)],
    ["share", (share) => percentText(share.share)],
    ["bound by", (share) => share.bound],
  ]);
  return shares.length > 0 && card(id, title, caption, html("div", { class: "tall" }, rows));
}

