// Reads dashboards with Grafana's own code, and prints what it makes of each panel, as JSON.
const fs = require("node:fs");
const { JSDOM } = require("jsdom");

const { window } = new JSDOM("", { url: "http://localhost" });
Object.assign(globalThis, { window, document: window.document });
for (const name of ["navigator", "location"]) {
  Object.defineProperty(globalThis, name, { value: window[name], configurable: true });
}
const grafana = require("@grafana/data");
const { parser } = require("@prometheus-io/lezer-promql");
const { lastValueFrom } = require("rxjs");

const transformers = Object.values(grafana.standardTransformers);
grafana.standardTransformersRegistry.setInit(() =>
  [...new Map(transformers.map((each) => [each.id, each])).values()].map((each) => ({
    id: each.id,
    name: each.id,
    transformation: each,
  })),
);
const units = new Set(grafana.getValueFormats().flatMap((kind) => kind.submenu.map((u) => u.value)));

function parses(query) {
  let well = true;
  const text = query.replaceAll("$__rate_interval", "1m");
  parser.parse(text).iterate({ enter: (node) => void (well &&= !node.type.isError) });
  return well;
}

function unknownParts(panel) {
  const { defaults = {}, overrides = [] } = panel.fieldConfig ?? {};
  const absentFrom = (registry) => (id) => !registry.getIfExists(id);
  return [
    ...[defaults.unit ?? []].flat().filter((unit) => !units.has(unit)),
    ...[defaults.color?.mode ?? []].flat().filter(absentFrom(grafana.fieldColorModeRegistry)),
    ...overrides.map((each) => each.matcher.id).filter(absentFrom(grafana.fieldMatchers)),
    ...(panel.options?.reduceOptions?.calcs ?? []).filter(absentFrom(grafana.fieldReducers)),
    ...(panel.transformations ?? [])
      .map((each) => each.id)
      .filter(absentFrom(grafana.standardTransformersRegistry)),
    ...(panel.targets ?? []).map((each) => each.expr).filter((query) => !parses(query)),
  ];
}

// A table's cells by column, each with its text and its place on the scale of colours.
async function cells(panel, rows) {
  const steps = grafana.transformDataFrame(panel.transformations, [grafana.toDataFrame(rows)]);
  const [frame] = await lastValueFrom(steps);
  const numbers = frame.fields.filter((f) => f.type === "number").flatMap((f) => f.values);
  const seen = numbers.filter((each) => each !== null);
  const config = { min: Math.min(...seen), max: Math.max(...seen), ...panel.fieldConfig?.defaults };
  const columns = frame.fields.map((field) => {
    const display = grafana.getDisplayProcessor({
      field: { ...field, config: field.type === "number" ? config : {} },
      theme: grafana.createTheme(),
    });
    const shown = field.values.map((value) => display(value));
    return [field.name, shown.map((each) => [grafana.formattedValueToString(each), each.percent])];
  });
  return Object.fromEntries(columns);
}

async function main() {
  const { panels, rows } = JSON.parse(fs.readFileSync(0, "utf8"));
  const found = { unknown: panels.flatMap(unknownParts), tables: {} };
  for (const panel of panels.filter((each) => each.type === "table")) {
    found.tables[panel.title] = await cells(panel, rows[panel.title]);
  }
  console.log(JSON.stringify(found));
}

main();
