// Folds chunks into blocks, by the same rules as the service's assembler. It touches no DOM, so a
// test runs the two side by side.

/** @type {Record<string, string | undefined>} */
const BLOCK_OF_DELTA = {
  "text-delta": "text",
  "reasoning-delta": "reasoning",
  "tool-call-delta": "tool-call",
};
const DELTA_OF_RUN = {
  "text-chunks": "text-delta",
  "reasoning-chunks": "reasoning-delta",
  "tool-call-chunks": "tool-call-delta",
};

/**
 * The type of block that a chunk adds to, if it is a delta.
 * @param {Chunk} chunk
 */
export function deltaKind(chunk) {
  return Object.hasOwn(BLOCK_OF_DELTA, chunk.type) ? BLOCK_OF_DELTA[chunk.type] : undefined;
}

/**
 * @param {StreamRecord[]} records
 * @returns {TimedChunk[]}
 */
export function expand(records) {
  return records.flatMap(
    /** @returns {TimedChunk[]} */ (record) => {
      if (record.type === "chunk") {
        if (typeof record.chunk.type !== "string") throw new TypeError("a chunk has no type");
        return [{ time: record.time, chunk: record.chunk }];
      }
      const { index, dt } = record;
      const type = DELTA_OF_RUN[record.type];
      const members = "args" in record ? record.args : record.texts;
      if (!type || members?.length !== dt.length + 1) throw new TypeError("a run is malformed");
      let time = record.time0;
      return members.map((text, position) => {
        if (position > 0) time += dt[position - 1];
        return {
          time,
          chunk:
            "args" in record
              ? { type, index, id: record.id, name: record.name, argumentsDelta: text }
              : { type, index, text },
        };
      });
    },
  );
}

export class Fold {
  /** @type {Map<number, {type: string, text: string, call: {id: string, name: string, arguments: string}, closed?: Block}>} */
  #slots = new Map();
  /** @type {Chunk["reason"]} */
  finish;
  count = 0;

  /** @param {StreamRecord[]} records */
  constructor(records = []) {
    this.add(records);
  }

  /**
   * Adds all of the records or, if one is malformed, none.
   * @param {StreamRecord[]} records
   */
  add(records) {
    for (const { chunk } of expand(records)) this.#push(chunk);
  }

  /** @param {Chunk} chunk */
  #push(chunk) {
    this.count += 1;
    if (chunk.type === "finish") this.finish = chunk.reason;
    const { index } = chunk;
    const type = deltaKind(chunk) ?? chunk.blockType ?? chunk.block?.type;
    if (index === undefined || type === undefined) return;
    const slot = this.#slots.get(index) ?? {
      type,
      text: "",
      call: { id: `call-${index}`, name: "", arguments: "" },
    };
    this.#slots.set(index, slot);
    if (slot.closed) return;
    if (chunk.type === "block-end") slot.closed = chunk.block;
    slot.text += chunk.text ?? "";
    if (chunk.type === "tool-call-delta") {
      const { name, arguments: before } = slot.call;
      slot.call = {
        id: chunk.id ?? "",
        name: chunk.name || name,
        arguments: before + chunk.argumentsDelta,
      };
    }
  }

  /**
   * Each block so far, under its index.
   * @returns {[number, Block][]}
   */
  indexedBlocks() {
    return [...this.#slots].flatMap(([index, { type, text, call, closed }]) => {
      const open =
        type === "tool-call"
          ? { type, ...call }
          : ["text", "reasoning"].includes(type) && { type, text };
      const block = closed ?? open;
      const dropped = !block || (block.type === "tool-call" && this.finish?.kind === "max-tokens");
      return dropped ? [] : [[index, block]];
    });
  }

  blocks() {
    return this.indexedBlocks().map(([, block]) => block);
  }
}
