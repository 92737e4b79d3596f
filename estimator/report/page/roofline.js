// Each distinct operator against the GPU's datasheet limits.

function rooflinePoints(detail) {
  const operators = detail.operators.map((operator) => ({ ...operator, total: 0, phase: 0, calls: 0 }));
  for (const kernel of detail.kernels) {
    const operator = operators[kernel.operator];
    operator.total += kernel.busy;
    operator.phase = kernel.phase;
    if (kernel.part === 0) operator.calls++;
  }
  return operators
    .filter((operator) => operator.total > 0 && operator.flops > 0 && operator.bytes > 0)
    .map((operator) => ({ ...operator, intensity: operator.flops / operator.bytes, rate: operator.flops / operator.us / 1e6 }))
    .sort((a, b) => b.total - a.total);
}

function logarithmicAxis(title, values) {
  const [first, last] = [Math.floor(Math.log10(smallest(values))), Math.ceil(Math.log10(largest(values) * 1.3))];
  const powers = Array.from({ length: last - first + 1 }, (_, i) => 10 ** (first + i));
  return { title, low: powers[0], high: powers.at(-1), ticks: powers, map: Math.log10 };
}

function rooflineCard(detail) {
  const whole = sum(detail.kernels.map((kernel) => kernel.busy));
  // The tiniest operators would stretch the axes over many empty decades.
  const points = rooflinePoints(detail).filter((point) => point.total > whole / 2000 && point.rate > 1e-4);
  const peaks = detail.peaks.map(([rate, dtype]) => [rate / 1e12, dtype]);
  const bandwidth = detail.bandwidth / 1e12;
  const highest = largest(peaks.map(([rate]) => rate));
  const across = logarithmicAxis("FLOP for each byte moved", [...points.map((point) => point.intensity), 1, highest / bandwidth]);
  const up = logarithmicAxis("TFLOP/s", [...points.map((point) => point.rate), across.low * bandwidth, highest]);
  const { element, x, y, points: line } = chart("Roofline plot", across, up);
  for (const [rate, dtype] of peaks) {
    const start = Math.min(across.low, rate / bandwidth);
    element.append(
      svg("polyline", { class: "limit", points: line([[start, start * bandwidth], [rate / bandwidth, rate], [across.high, rate]]) }),
      svg("text", { x: x(rate / bandwidth) - 8, y: y(rate) - 4, "text-anchor": "end" }, `${dtype}: ${numberText(rate)} TFLOP/s`),
    );
  }
  for (const point of points) {
    const about = `${point.name}\n${point.shapes}\n${point.calls} × ${timeText(point.us / 1000)}, ${numberText(point.rate)} TFLOP/s`;
    const radius = 2.5 + 26 * Math.sqrt(point.total / whole);
    const style = `fill:${colour(point.phase)};fill-opacity:.55;stroke:${colour(point.phase)}`;
    element.append(svg("circle", { cx: x(point.intensity), cy: y(point.rate), r: radius, style }, svg("title", {}, about)));
  }
  const caption = `Sized by time; point at an operator for its shapes. The slope is ${numberText(bandwidth * 1000)} GB/s.`;
  return card("roofline", "Roofline", caption, element, legend(PHASES));
}

