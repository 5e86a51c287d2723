// The map and its controls. Every answer was worked out by ppa, and is only looked up here.

const winnerMap = embedded("winner-map");
const sliders = winnerMap.controls.map(({ name }) => document.getElementById(name));
const map = document.getElementById("map");
const ROW_PX = 36;
const NOTHING_FITS = { headline: "Nothing fits", detail: "Raise the storage limit." };

function answerAt(places) {
  const cell = places.reduce((sum, place, axis) => sum * winnerMap.controls[axis].labels.length + place);
  return winnerMap.answers[winnerMap.cells[cell]];
}

function asText(text) {
  return Object.assign(document.createElement("p"), { textContent: text }).innerHTML;
}

function showAnswer(places) {
  const answer = answerAt(places) ?? NOTHING_FITS;
  const flags = winnerMap.controls.map((control, axis) => control.flags[places[axis]]);
  const box = document.getElementById("answer");
  box.dataset.strategy = answer.strategy ?? "";
  box.querySelector("b").textContent = answer.headline;
  box.querySelector("p").textContent = [answer.tie, answer.detail].filter(Boolean).join(" ");
  box.querySelector("code").textContent = [winnerMap.command, ...flags].filter(Boolean).join(" ");
  winnerMap.controls.forEach(({ name, labels }, axis) => {
    document.querySelector(`output[for=${name}]`).textContent = labels[places[axis]];
    sliders[axis].setAttribute("aria-valuetext", labels[places[axis]]);
  });
}

function drawMap([cores, disk, ...limits]) {
  const disks = winnerMap.controls[1].labels;
  const grid = (cell) =>
    disks.map((_, y) =>
      winnerMap.cores.map((_, x) => {
        const answer = answerAt([x, y, ...limits]);
        return answer && cell(answer, x === winnerMap.here[0] && y === winnerMap.here[1]);
      }),
    );
  const narrow = map.clientWidth < 600;
  const count = winnerMap.winners.length;
  const ticks = (texts) => ({ tickvals: texts.map((_, place) => place), ticktext: texts, showgrid: false });
  const heatmap = {
    type: "heatmap",
    z: grid((answer) => answer.winner + 0.5),
    zmin: 0,
    zmax: count,
    colorscale: winnerMap.winners.flatMap(({ colour }, place) => [
      [place / count, `${colour}8c`],
      [(place + 1) / count, `${colour}8c`],
    ]),
    showscale: false,
    xgap: 2,
    ygap: 2,
    hoverongaps: false,
    hovertext: grid((answer) => [answer.headline, answer.tie].filter(Boolean).map(asText).join("<br>")),
    text: grid((answer, here) => {
      const [pick, ...ties] = [answer.winner, ...answer.ties].map((place) => winnerMap.winners[place].letter);
      const tie = ties.length ? `=${ties.length > (narrow ? 1 : 3) ? "…" : ties.join("")}` : "";
      return `${here ? "★" : ""}<b>${pick}</b>${tie}${narrow || tie ? "<br>" : " "}${answer.brief}`;
    }),
    texttemplate: "%{text}",
    textfont: { size: narrow ? 10 : 12, color: "var(--ink)" },
  };
  const outline = { x0: cores - 0.5, x1: cores + 0.5, y0: disk - 0.5, y1: disk + 0.5 };
  const layout = {
    height: ROW_PX * disks.length + 50,
    xaxis: { title: { text: "cores" }, ...ticks(winnerMap.cores) },
    yaxis: { autorange: "reversed", ...ticks(disks.map((it) => it.replace(", ", narrow ? "<br>" : ", "))) },
    shapes: [{ type: "rect", ...outline, line: { color: "var(--ink)", width: 3 } }],
  };
  return draw(map, { data: [heatmap], layout });
}

function update() {
  const places = sliders.map((slider) => slider.valueAsNumber);
  showAnswer(places);
  return drawMap(places);
}

update().then(() =>
  map.on("plotly_click", ({ points: [{ x, y }] }) => {
    [sliders[0].value, sliders[1].value] = [x, y];
    update();
  }),
);
sliders.forEach((slider) => slider.addEventListener("input", update));
darkMode.addEventListener("change", update);
addEventListener("resize", update);
