// A standalone client for Node and the browser. Run `npm install`, and `node client.mjs` to check it.
//
//   const client = await open();
//   const [z] = await client.encodeTexts(["a note"], { key });
//
// Each `encode` function takes the same three options, and returns the same releases as
// `infocensor encode` does with them:
//
// - key: a backend's secret, or one person's own from `personKey`. A device gets only the latter.
// - group: an array of the person that each row belongs to. It is not needed with a person's own key.
//   If several columns identify a person, each entry is an array of them.
// - ids: an array of each row's id. With ids, a record that is sent again gets the same vector.
//   Without them the noise is fresh each time.

import { blake2b } from "@noble/hashes/blake2.js";
import { hmac } from "@noble/hashes/hmac.js";
import { sha256 } from "@noble/hashes/sha2.js";
import { shake128, shake256 } from "@noble/hashes/sha3.js";
import { bytesToHex, concatBytes, randomBytes } from "@noble/hashes/utils.js";
import * as ort from "onnxruntime-web";

const BATCH = 32;
const BICUBIC = 3;
// As seconds this is in the year 5138. Any date after 1973 in milliseconds exceeds it.
const MAX_SECONDS = 1e11;
const ISO_DATE = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?)(Z|[+-]\d\d:\d\d)?)?$/;
// The thresholds of `infocensor encode`'s input drift check. client.py explains each of them.
const [FAR_ROWS, FAR_SHARE] = [10, 0.1];
const [DRIFT, GROSS, NARROW, TIGHT, MIN_BLANK_ROWS, Z] = [1.25, 20, 100, 2.5, 20, 3.2905];
const MIN_KEY_LENGTH = 16;
const PERSON_KEY = /^person-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{64}$/;
// The characters that Python counts as white space, which differ slightly from those of `trim`.
const SPACE = /[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]/;
const RARE_CHINESE =
  /[\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
const ARRAYS = {
  float64: Float64Array,
  float32: Float32Array,
  uint8: Uint8Array,
  int32: Int32Array,
  int64: BigInt64Array,
};

const utf8 = (text) => new TextEncoder().encode(text.replace(/\p{Surrogate}/gu, "?"));
const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
const flat = (value) => (typeof value === "object" && value ? [...value].flatMap(flat) : [value]);

// Removes surrounding white space, exactly as Python's `str.strip` does.
function strip(text) {
  let [start, end] = [0, text.length];
  while (start < end && SPACE.test(text[start])) start++;
  while (start < end && SPACE.test(text[end - 1])) end--;
  return text.slice(start, end);
}

// Returns an id as normalised text, so that 17, "17.0" and " 17" are the same id.
function idText(value) {
  if (!["string", "number", "bigint"].includes(typeof (value ?? ""))) {
    throw new Error("An id must be a string or a number.");
  }
  if (Number.isInteger(value) && !Number.isSafeInteger(value)) {
    throw new Error("An id has lost digits as a number. Give it as a string.");
  }
  const text = Number.isNaN(value) ? "" : strip(String(value ?? "")).replace(/^(-?\d+)\.0$/, "$1");
  if (!text) throw new Error("A row has no id or no person, and its key depends on that.");
  return text;
}

// Returns a person's id as text. If the model names several columns, it needs a part for each.
function personText(person, columns) {
  const parts = Array.isArray(person) ? person : [person];
  if (columns.length && parts.length !== columns.length) {
    throw new Error(`For this model a person is identified by ${columns.join(" and ")} together.`);
  }
  return parts.length === 1 ? idText(parts[0]) : JSON.stringify(parts.map(idText));
}

// Validates a key, and derives the person's own key from it. With no person, or if it is already
// that person's key, it returns the key itself.
function keyFor(key, model, person) {
  if (typeof key !== "string" || key.length < MIN_KEY_LENGTH || key !== strip(key)) {
    throw new Error(
      `This needs a key: ${MIN_KEY_LENGTH} characters or more, with no space around.`,
    );
  }
  const parsed = PERSON_KEY.exec(key);
  if (!parsed && /person-[0-9a-f]{8}-/i.test(key)) {
    throw new Error("This looks like a person's key that was damaged. Derive it again.");
  }
  if (parsed && parsed[1] !== model.slice(0, 8)) {
    throw new Error("This person's key is for another model. Derive it again for this one.");
  }
  if (person === undefined) return key;
  const owner = bytesToHex(sha256(utf8(person))).slice(0, 8);
  if (parsed && parsed[2] !== owner) {
    throw new Error("This key is one person's own, and a row is another's.");
  }
  const secret = bytesToHex(hmac(sha256, utf8(key), utf8(`person ${model} ${person}`)));
  return parsed ? key : `person-${model.slice(0, 8)}-${owner}-${secret}`;
}

// Returns `size` pseudorandom bytes, which are the same for the same key, model, content and id.
function noiseBytes(key, model, content, id, size) {
  const unpadded = content.subarray(0, content.findLastIndex(Boolean) + 1);
  const digest = blake2b(unpadded, { key: sha256(utf8(model + key)), dkLen: 32 });
  return shake256(concatBytes(digest, utf8(id)), { dkLen: size });
}

// Returns a function that normalises a vector and applies this key's rotation to it. The rotation is
// uniformly distributed, and is a product of Householder reflections (Stewart, 1980).
function rotation(key, dim) {
  const pairs = Math.ceil((dim * (dim + 1)) / 4);
  const stream = shake128(utf8(`rotation ${key}`), { dkLen: 8 * pairs + dim });
  const words = new DataView(stream.buffer, stream.byteOffset);
  // The Box-Muller transform turns the stream into standard normal values.
  const normals = new Float64Array(2 * pairs);
  for (let at = 0; at < pairs; at++) {
    const radius = Math.sqrt(-2 * Math.log((words.getUint32(4 * at, true) + 0.5) / 2 ** 32));
    const angle = (2 * Math.PI * words.getUint32(4 * (pairs + at), true)) / 2 ** 32;
    [normals[at], normals[pairs + at]] = [radius * Math.cos(angle), radius * Math.sin(angle)];
  }
  const dot = (left, right) => left.reduce((sum, value, at) => sum + value * right[at], 0);
  const reflections = Array.from({ length: dim - 1 }, (_, axis) => {
    const normal = normals.subarray(axis * dim - (axis * (axis - 1)) / 2).slice(0, dim - axis);
    const length = Math.sqrt(dot(normal, normal));
    normal[0] = Math.abs(normal[0]) + length;
    return { axis, normal, scale: length * normal[0] };
  }).reverse();
  return (vector) => {
    const unit = Float64Array.from(vector);
    // A zero would stand out, so it gets a direction like any other.
    if (!unit.some(Boolean)) unit[0] = 1;
    const length = Math.sqrt(dot(unit, unit));
    const rotated = unit.map(
      (value, at) => (value / length) * (1 - 2 * (stream[8 * pairs + at] & 1)),
    );
    for (const { axis, normal, scale } of reflections) {
      const along = dot(normal, rotated.subarray(axis)) / scale;
      normal.forEach((value, at) => (rotated[axis + at] -= along * value));
    }
    return Float32Array.from(rotated);
  };
}

// Returns, for each output pixel of a resize, its first source pixel and its filter weights. They are
// in Pillow's fixed-point format, so that the result matches Pillow's bit for bit.
function taps(from, to, resample) {
  const cubic = (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5);
  const [reach, curve] = resample === BICUBIC ? [2, cubic] : [1, (x) => 1 - x];
  const scale = Math.max(1, from / to);
  return Array.from({ length: to }, (_, at) => {
    const centre = (at + 0.5) * (from / to);
    const first = Math.max(0, Math.trunc(centre - reach * scale + 0.5));
    const length = Math.min(from, Math.trunc(centre + reach * scale + 0.5)) - first;
    const offsets = Array.from({ length }, (_, n) => Math.abs((n + first - centre + 0.5) * (1 / scale)));
    const weights = offsets.map((x) => (x < reach ? curve(x) : 0));
    const sum = weights.reduce((total, weight) => total + weight);
    const fixed = (weight) => Math.trunc((weight / sum) * 2 ** 22 + (weight < 0 ? -0.5 : 0.5));
    return { first, weights: weights.map(fixed) };
  });
}

// Puts an RGBA image on white, then resizes and crops it to the RGB square that the model takes.
function framed({ data, width, height }, { side, edge, keep_aspect, resample }) {
  if (data?.length !== 4 * width * height) {
    throw new Error("An image is a Blob, or {data, width, height} with four bytes for each pixel.");
  }
  let pixels = Uint8ClampedArray.from({ length: 3 * width * height }, (_, at) => {
    const start = 4 * Math.floor(at / 3);
    return 255 - ((255 - data[start + (at % 3)]) * data[start + 3]) / 255;
  });
  // Each pass resizes and crops the rows, and transposes the image.
  for (const [from, rows] of [[width, height], [height, side]]) {
    const to = keep_aspect ? Math.trunc((edge * from) / Math.min(width, height)) : edge;
    const [kept, before] = [taps(from, to, resample).slice((to - side) >> 1), pixels];
    pixels = Uint8ClampedArray.from({ length: 3 * side * rows }, (_, at) => {
      const { first, weights } = kept[Math.floor(at / 3 / rows)];
      const start = 3 * ((Math.floor(at / 3) % rows) * from + first) + (at % 3);
      return weights.reduce((sum, weight, n) => sum + weight * before[start + 3 * n], 2 ** 21) >> 22;
    });
  }
  return bytesOf(pixels);
}

// Decodes a Blob to RGBA pixels, which only a browser can do. Any other image is returned as it is.
async function decoded(image) {
  if (!(image instanceof Blob)) return image;
  const bitmap = await createImageBitmap(image, { colorSpaceConversion: "none" });
  const page = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
  page.drawImage(bitmap, 0, 0);
  return page.getImageData(0, 0, bitmap.width, bitmap.height);
}

// Reads a file of the export from the folder or URL that this module is in.
async function readBeside(name) {
  const url = new URL(name, import.meta.url);
  if (url.protocol === "file:") return (await import("node:fs/promises")).readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url}: ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

const isMissing = (value) =>
  value == null || Number.isNaN(value) || (typeof value === "string" && !strip(value));

// Returns a date as its seconds since 1970. One with no time zone is in UTC.
function seconds(value, name) {
  if (typeof value === "string") {
    const [, day, time = "00:00", zone = "Z"] = ISO_DATE.exec(strip(value)) ?? [];
    value = new Date(day ? `${day}T${time}${zone}` : NaN);
    // JavaScript takes 31 February for a day in March.
    if (Number.isNaN(+value) || !new Date(day).toISOString().startsWith(day)) value = new Date(NaN);
  }
  const result = value instanceof Date ? value.getTime() / 1000 : Number(value);
  if (!(Math.abs(result) <= MAX_SECONDS)) {
    throw new Error(`'${name}' takes a Date, a text such as 2024-01-31, or seconds since 1970.`);
  }
  return result;
}

// Returns one cell of a column of numbers or dates, with NaN for a missing value.
function numberOf(value, { name, time, missing = [] }) {
  if (isMissing(value) || missing.includes(strip(String(value)))) return NaN;
  if (time) return seconds(value, name);
  if (!["number", "bigint", "boolean"].includes(typeof value) || !Number.isFinite(Number(value))) {
    throw new Error(`'${name}' takes finite numbers, and holds something else.`);
  }
  return Number(value);
}

// Converts one cell of a table to the form that the graph takes.
function cellOf(value, port, column) {
  if (port.type === "string") {
    if (typeof value === "object" && value) throw new Error(`'${port.name}' takes one value a row.`);
    return isMissing(value) ? "" : String(value);
  }
  const [size] = port.shape;
  if (!size) return numberOf(value, column);
  const entries = isMissing(value) ? [] : flat(value);
  if (!entries.length) return Array(size).fill(NaN);
  if (entries.length !== size) throw new Error(`Each row of '${port.name}' must have ${size} entries.`);
  return entries.map((entry) => numberOf(entry, column));
}

// Returns how these rows of numbers differ from the training rows, which `profile` describes, or null.
function driftProblem(profile, rows) {
  const { name, low, high, whole, length, directions = [] } = profile;
  const dot = (left, right) => left.reduce((sum, value, at) => sum + value * right[at], 0);
  const present = rows.map((row) => [row, Math.sqrt(dot(row, row))]).filter(([, size]) => size > 0);
  const count = (test) => present.filter(([row, size]) => test(row, size)).length;
  const clearlyMost = (some) => 2 * some - present.length > Z * Math.sqrt(present.length);
  const beyond = (size) => Math.max(size / high, low / size);
  const farOff = (_, size) => beyond(size) > GROSS && high < (size > high ? NARROW : TIGHT) * low;
  const misdirected = (row, size) =>
    directions.some((d) => dot(row, d.axis) < d.low * size || dot(row, d.axis) > d.high * size);
  if (!present.length) return null;
  if (whole != null && count((row) => row.every(Number.isInteger) !== whole) > present.length / 2) {
    return `'${name}' is quantised now or was in training, but not both.`;
  }
  const unusual = count((_, size) => beyond(size) > DRIFT);
  const manyFarOff = count(farOff) >= Math.min(present.length, Math.max(FAR_ROWS, FAR_SHARE * present.length));
  if (length == null && (manyFarOff || clearlyMost(unusual))) {
    return `'${name}' seems to be in another unit or scale: in training it lay from ${low} to ${high}.`;
  }
  return clearlyMost(count(misdirected)) ? `'${name}' seems to come from another embedder.` : null;
}

// Returns whether a cell is missing, or is a category unknown to the model.
function isBlank(cell, { kind, categories }) {
  if (kind === "numeric") return Number.isNaN(flat(cell)[0]);
  // Outside ASCII, only the graph knows which spellings are the same.
  const spelt = strip(cell).toLowerCase().replace(/\s+/g, " ").replace(/\.0$/, "");
  return /^[\x00-\x7f]*$/.test(spelt) && !categories.includes(spelt);
}

// Converts a table's columns. It refuses another unit or embedder, and a column that is all blank.
function checkedTable(values, { table, client, variety }, unusual, constant) {
  const described = new Map(table.columns.map((column) => [column.name, column]));
  const [columns, raw] = [Object.create(null), new Map()];
  for (const port of client.slice(0, -1)) {
    const column = described.get(port.columns[0]);
    if (values[port.name]?.length !== values[client[0].name]?.length || !values[port.name]) {
      throw new Error(`'${port.name}' needs one value for each row.`);
    }
    const cells = Array.from(values[port.name], (value) => cellOf(value, port, column));
    columns[port.name] = cells;
    port.columns.forEach((name, at) => raw.set(name, cells.map((cell) => (port.shape.length ? cell[at] : cell))));
    const notChance = Z ** 2 / (cells.length + Z ** 2) < (variety[column.name] ?? 1);
    const lost = cells.length >= MIN_BLANK_ROWS && notChance && cells.every((c) => isBlank(c, column));
    if (lost && !constant.includes(port.name)) {
      throw new Error(
        `'${port.name}' is blank or unknown to the model in every row. If that is meant, pass ` +
          `constant: ['${port.name}'].`,
      );
    }
  }
  for (const profile of table.magnitudes ?? []) {
    const entries = profile.columns.map((name) => raw.get(name));
    refuseDrift(profile, entries[0].map((_, row) => entries.map((cells) => cells[row])), unusual);
  }
  return columns;
}

// Throws if the rows have drifted, unless the caller listed that input in `unusual`.
function refuseDrift(profile, rows, unusual) {
  const problem = unusual.includes(profile.name) ? null : driftProblem(profile, rows);
  if (problem) throw new Error(`${problem} If that is meant, pass unusual: ['${profile.name}'].`);
}

// Builds the tensor for one of the graph's inputs, and checks its shape.
function tensor({ name, type, shape }, rows) {
  const values = flat(rows);
  const dims = [rows.length, ...shape.map((size) => (size === "length" ? rows[0].length : size))];
  if (values.length !== dims.reduce((product, size) => product * size)) {
    throw new Error(`Each row of '${name}' must have the shape (${dims.slice(1)}).`);
  }
  if (type === "string")
    return new ort.Tensor(
      type,
      values.map((v) => String(v ?? "")),
      dims,
    );
  const convert = type === "int64" ? BigInt : (value) => value ?? NaN;
  return new ort.Tensor(type, ARRAYS[type].from(values, convert), dims);
}

// Splits a tensor into its rows.
const rowsOf = ({ data, dims }) =>
  Array.from({ length: dims[0] }, (_, row) =>
    data.slice((row * data.length) / dims[0], ((row + 1) * data.length) / dims[0]),
  );

/**
 * Loads the export, and returns its client. `read` returns the bytes of one of the export's files,
 * by name. By default they are read from beside this module.
 */
export async function open(read = readBeside) {
  const json = async (name) => JSON.parse(new TextDecoder().decode(await read(name)));
  const graph = async (name) => {
    const session = await ort.InferenceSession.create(await read(name));
    return async (feeds) => rowsOf(Object.values(await session.run(feeds))[0]);
  };
  const inputs = await json("inputs.json");
  const [ports, random] = [inputs.client.slice(0, -1), inputs.client.at(-1)];
  const [noiseSize] = random.shape;
  const release = await graph("client.onnx");
  const features = inputs.table && noiseSize ? await graph("content.onnx") : null;
  const feedsOf = (columns, start, end) =>
    Object.fromEntries(ports.map((p) => [p.name, tensor(p, columns[p.name].slice(start, end))]));

  let tokenise = () => {
    throw new Error("This model has no text backbone. Call encode.");
  };
  if ("prompt" in inputs) {
    const [{ Tokenizer }, settings] = [
      await import("@huggingface/tokenizers"),
      await json("tokenizer.json"),
    ];
    const [tokenizer, longest] = [new Tokenizer(settings, {}), settings.truncation.max_length];
    const [bare, whole] = [false, true].map(
      (s) => tokenizer.encode("a", { add_special_tokens: s }).ids,
    );
    // The special tokens that end a text stay when it is cut.
    const ending = whole.length - 1 - whole.lastIndexOf(bare.at(-1));
    const cut = (ids) => ids.filter((_, at) => at < longest - ending || at >= ids.length - ending);
    // Unlike Python's tokenizers, this library lower-cases a final Σ to ς, and puts no spaces around
    // rare Chinese characters. The text is adjusted first, so that both give the same tokens.
    const rules = JSON.stringify(settings.normalizer);
    const adjusted = (text) =>
      text
        .replaceAll("Σ", /"lowercase":true|"Lowercase"/.test(rules) ? "σ" : "Σ")
        .replace(RARE_CHINESE, rules.includes('"handle_chinese_chars":true') ? " $& " : "$&");
    tokenise = (texts, prompt, warn = console.warn) => {
      const rows = texts.map((text) => cut(tokenizer.encode(adjusted(prompt + strip(text))).ids));
      const length = Math.max(...rows.map((ids) => ids.length));
      if (length === longest && inputs.backbone.long_texts === "parts") {
        throw new Error("This model embeds a long text in parts. Use `infocensor encode`.");
      }
      if (length === longest) warn(`A text is cut after ${longest} tokens.`);
      return rows.map((ids) => [...ids, ...Array(length - ids.length).fill(-1)]);
    };
  }

  // Returns each row's content, from which its keyed noise is derived. Adding 0 turns -0 into 0.
  async function contentsOf(feeds) {
    if ("prompt" in inputs) throw new Error("Keyed noise needs the texts. Call encodeTexts.");
    const rows = features ? await features(feeds) : rowsOf(Object.values(feeds)[0]);
    const bytes = rows.map((row) =>
      bytesOf(row instanceof Float32Array ? row.map((v) => v + 0) : row),
    );
    return inputs.backbone ? bytes.map((row) => sha256(row)) : bytes;
  }

  // Returns the releases of `count` rows, computed in batches. `batch(start, end)` returns those rows'
  // inputs for the graph, and a function that computes their contents. `idPrefix` is put before each
  // id when its noise is derived.
  async function encodeRows(count, batch, { key, group, ids, ...unknown } = {}, idPrefix = "") {
    for (const name in unknown) throw new Error(`'${name}' is not an option. Give key, group or ids.`);
    const normalisedIds = (values, name) => {
      if (!Array.isArray(values) || values.length !== count) {
        throw new Error(`Give ${name} as an array, with one for each of the ${count} rows.`);
      }
      const joint = name === "group" && inputs.group_columns.length;
      return Array.from(values, (id) => (joint ? personText(id, inputs.group_columns) : idText(id)));
    };
    const rowIds = ids === undefined ? undefined : normalisedIds(ids, "ids");
    const keyed = noiseSize > 0 && rowIds !== undefined;
    let keys = [];
    if (inputs.personal || keyed) {
      const people = group === undefined ? [] : normalisedIds(group, "group");
      keys = Array.from({ length: count }, (_, row) => keyFor(key, inputs.model, people[row]));
    } else if (key !== undefined && !rowIds) {
      throw new Error("A key needs ids, or people with equal inputs would get equal releases.");
    }
    if (inputs.personal && !keys.every((rowKey) => PERSON_KEY.test(rowKey))) {
      throw new Error(
        "One rotation for all would protect nobody. Give the group, or a person's own key.",
      );
    }
    const released = [];
    for (let start = 0; start < count; start += BATCH) {
      const end = Math.min(start + BATCH, count);
      const [feeds, contents] = batch(start, end);
      // Never seed, reuse, log or send these bytes.
      const bytes = keyed
        ? (await contents()).map((c, at) =>
            noiseBytes(keys[start + at], inputs.model, c, idPrefix + rowIds[start + at], noiseSize),
          )
        : Array.from({ length: end - start }, () => randomBytes(noiseSize));
      const noise = new ort.Tensor("uint8", concatBytes(...bytes), [end - start, noiseSize]);
      released.push(...(await release({ ...feeds, random: noise })));
    }
    if (inputs.personal) {
      for (const secret of new Set(keys)) {
        const rotate = rotation(secret, released[0].length);
        keys.forEach((rowKey, row) => {
          if (rowKey === secret) released[row] = rotate(released[row]);
        });
      }
    }
    return released;
  }

  const client = {
    /** Derives, on a backend, the key for one person's devices. It works for no one else. */
    personKey: (key, person) => keyFor(key, inputs.model, personText(person, inputs.group_columns)),

    /**
     * Returns each row's release, as a Float32Array. `columns` maps each input's name to its values.
     * `unusual` names the inputs whose unit or embedder is meant to differ from that in training,
     * and `constant` those that are meant to be blank.
     */
    async encode(columns, { unusual = [], constant = [], ...options } = {}) {
      if (inputs.table) columns = checkedTable(columns, inputs, [unusual].flat(), [constant].flat());
      if (inputs.backbone?.magnitude) {
        const { name } = ports[0];
        const lengthOf = (row) => [Math.sqrt(flat(row).reduce((sum, v) => sum + Number(v) ** 2, 0))];
        refuseDrift({ ...inputs.backbone.magnitude, name }, columns[name].map(lengthOf), [unusual].flat());
      }
      const batch = (start, end) => {
        const feeds = feedsOf(columns, start, end);
        return [feeds, () => contentsOf(feeds)];
      };
      return encodeRows(columns[ports[0].name].length, batch, options);
    },

    /**
     * Returns each image's release. An image is an upright {data, width, height} in RGBA, or in a
     * browser also a Blob.
     */
    async encodeImages(images, options) {
      const pixels = [];
      for (const image of images) pixels.push(framed(await decoded(image), inputs.framing));
      return client.encode({ pixels }, options);
    },

    /**
     * Returns each text's release. With `query: true`, it uses the backbone's prompt for queries.
     * If the model has a target, a blank text gets a row of NaN, and so no prediction.
     */
    async encodeTexts(texts, { query, warn, ...options } = {}) {
      if (!Array.isArray(texts)) throw new TypeError("Give an array of texts, even for one.");
      texts = Array.from(texts, (text) => text ?? "");
      const prompt = query ? inputs.query_prompt : inputs.prompt;
      const batch = (start, end) => {
        const some = texts.slice(start, end);
        return [
          feedsOf({ tokens: tokenise(some, prompt, warn) }),
          () => some.map((text) => sha256(utf8(strip(text)))),
        ];
      };
      const idPrefix = prompt === inputs.prompt ? "" : "query\0";
      const released = await encodeRows(texts.length, batch, options, idPrefix);
      return released.map((row, at) => (inputs.predicts && !strip(texts[at]) ? row.fill(NaN) : row));
    },

    /** Throws unless this client gives the releases of port_check.json. */
    async check() {
      const { inputs: columns, z, texts, picture, keyed, tolerance } = await json("port_check.json");
      const agree = (what, actual, expected, within = tolerance) => {
        const [left, right] = [flat(actual), flat(expected)];
        const near = (value, at) =>
          value === left[at] || Math.abs(left[at] - value) <= within * (1 + Math.abs(value));
        if (left.length !== right.length || !right.every(near))
          throw new Error(`The ${what} differ from port_check.json.`);
      };
      agree(
        "releases",
        await release({ ...feedsOf(columns), random: tensor(random, columns.random) }),
        z,
      );
      const [options, warn] = [{ key: keyed.key, group: keyed.group, ids: keyed.ids }, () => {}];
      if (texts) {
        agree("tokens", tokenise(texts, inputs.prompt, warn), columns.tokens, 0);
        const [queryRelease] = await client.encodeTexts(texts, { ...options, query: true, warn });
        agree("queries", queryRelease, keyed.query);
      }
      if (picture) agree("pixels", bytesToHex(sha256(framed(picture, inputs.framing))), picture.sha256);
      // The generated rows are unusual on purpose, so the drift check is waived.
      const unusual = [ports[0].name, ...(inputs.table?.magnitudes ?? []).map(({ name }) => name)];
      const released = await (texts
        ? client.encodeTexts(texts, { ...options, warn })
        : client.encode(columns, { ...options, unusual }));
      agree("keyed releases", released, keyed.z);
      agree("person's keys", client.personKey(keyed.key, keyed.group[0]), keyed.person_key);
      return `This client gives the expected releases for all ${released.length} rows.`;
    },
  };
  return client;
}

if (globalThis.process?.argv?.[1]?.match(/(^|[\\/])client\.mjs$/)) {
  console.log(await (await open()).check());
}
