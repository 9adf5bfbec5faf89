// Evaluates a lathost predictor with no dependency, as docs/format.md specifies it.
//   node evaluate.mjs predictor.json model.json
// model.json is {"kernels": [{"family": "CONV_2D/float32", "quantities": {"rows": 784, ...}}, ...]}, in running order.
import { readFileSync } from "node:fs";

const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamp = (value) => Math.min(Math.max(value, 0), 1);

function work(term, q) {
  return term.split(" ").filter(Boolean).reduce((product, factor) => {
    const [name, tile] = factor.split(":");
    return product * (tile ? Math.ceil(q[name] / tile) * tile : q[name]);
  }, 1);
}

function correction(model, q) {
  const found = model.corrections?.findLast(({ match }) => model.corrected_by.every((name, i) => q[name] === match[i]));
  const isWithin = found && found.bytes[0] <= q.bytes && q.bytes <= found.bytes.at(-1);
  if (model.corrected_only && !isWithin) throw new Error("this layer was not measured");
  if (!found) return 1;
  const { bytes, factors } = found;
  const i = bytes.findIndex((size) => size > q.bytes);
  if (i <= 0) return factors.at(i);
  return factors[i - 1] + ((factors[i] - factors[i - 1]) * (q.bytes - bytes[i - 1])) / (bytes[i] - bytes[i - 1]);
}

function alone(model, q) {
  let region = model.tree;
  while (Array.isArray(region)) region = q[region[0]] <= region[1] ? region[2] : region[3];
  const ns = sum(region.terms.map((index, i) => region.ns[i] * work(model.terms[index], q)));
  const beyond = Object.entries(model.swept).flatMap(([n, [low, high]]) => [(q[n] + 1) / (high + 1), (low + 1) / (q[n] + 1)]);
  return { ms: (ns / 1e6) * correction(model, q), spread: region.spread + 0.08 * Math.log(Math.max(1, ...beyond)) };
}

function predict({ format, version, kernels: models, context }, { kernels, repeated_weight_bytes = 0 }) {
  if (format !== "lathost-predictor" || version !== 1) throw new Error("not a predictor of version 1");
  const largest = kernels.reduce((most, k) => Math.max(most, k.quantities.activation_bytes), 0);
  const weights = (q) => q.weight_bytes - (context.by_kind ? q.unread_bytes ?? 0 : 0);
  const footprint = sum(kernels.map((k) => weights(k.quantities))) - repeated_weight_bytes + largest;
  const spilled = (bytes, cache) => clamp(Math.log2(Math.max(bytes, 1) / cache.bytes) + 0.5);
  const timed = kernels.map(({ family, quantities: q }) => {
    if (!Object.hasOwn(models, family)) throw new Error(`${family} was not measured`);
    const { ms, spread } = alone(models[family], q);
    const scaled = ms * models[family].scale;
    return { q, scaled, spread, traffic: scaled * (context.traffic_bytes_per_ms ?? 0) };
  });
  const cycled = footprint + sum(timed.map((k) => k.traffic));
  const evicted = (inModel, own, cache) => Math.max(spilled(inModel, cache) - spilled(own, cache), 0);
  let launched = 0, finished = 0, weightedSpread = 0;
  const kernel_ms = timed.map(({ q, scaled, spread, traffic }) => {
    const own = weights(q) + q.activation_bytes;
    const refill = (cache) => {
      const ofWeights = evicted(cycled, own + traffic, cache);
      const ofActivations = context.by_kind ? evicted(2 * largest, own, cache) : ofWeights;
      return ofWeights * cache.weight_ns_per_byte * weights(q) + ofActivations * cache.activation_ns_per_byte * q.activation_bytes;
    };
    const inside = scaled + context.kernel_ms + sum(context.caches.map(refill)) / 1e6;
    if (inside > 0) launched += context.launch_ms ?? 0;
    const wait = Math.max(launched - finished, 0);
    finished += wait + Math.max(inside, 0);
    const total = Math.max(inside + wait, 0) + context.invoke_ms / kernels.length;
    weightedSpread += total * spread;
    return total;
  });
  const latency_ms = Math.max(sum(kernel_ms), context.invoke_ms, 1e-9);
  const widening = 1 + Math.hypot(context.interval_base, (context.interval_per_spread * weightedSpread) / latency_ms);
  return { latency_ms, low_ms: latency_ms / widening, high_ms: latency_ms * widening, kernel_ms };
}

const [predictor, model] = process.argv.slice(2).map((path) => JSON.parse(readFileSync(path, "utf8")));
console.log(JSON.stringify(predict(predictor, model)));
