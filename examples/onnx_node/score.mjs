// Judge tightening curves with an exported model: node score.mjs model.onnx curves.json
// curves.json is a list of curves such as {"angle": [...], "torque": [...]}, each of any length.
import { readFile } from "node:fs/promises";

// In the order that `trainrig export` prints.
const CHANNELS = ["angle", "torque"];

const [modelFile, curvesFile] = process.argv.slice(2);
// onnxruntime reports its use to its makers, unless this is set before it loads.
process.env.ORT_DISABLE_TELEMETRY ??= "1";
const ort = await import("onnxruntime-node");
const session = await ort.InferenceSession.create(modelFile);

for (const curve of JSON.parse(await readFile(curvesFile, "utf8"))) {
  const rows = curve[CHANNELS[0]].map((_, row) => CHANNELS.map((name) => curve[name][row] ?? NaN));
  const signal = new ort.Tensor("float64", rows.flat(), [1, rows.length, CHANNELS.length]);
  const outputs = await session.run({ signal });
  const verdict = Object.fromEntries(session.outputNames.map((n) => [n, outputs[n].data[0]]));
  console.log(JSON.stringify({ ...verdict, is_anomaly: Boolean(verdict.is_anomaly) }));
}
