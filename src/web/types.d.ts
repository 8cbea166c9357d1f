// The page's names for the types in api.d.ts, which is generated. Only the type checker reads either.

type Schemas = import("./api.js").components["schemas"];
type Operations = import("./api.js").operations;

/** What each method takes. */
type Payloads = {
  [Name in keyof Operations]: Operations[Name] extends {
    requestBody: { content: { "application/json": { payload: infer Payload } } };
  }
    ? Payload
    : never;
};

/** What each method gives. */
type Values = {
  [Name in keyof Operations]: Operations[Name] extends {
    responses: { 200: { content: { "application/json": { result: { value: infer Value } } } } };
  }
    ? Value
    : never;
};

/** The cases of a union, without the one that stands for all unknown cases. */
type Known<Union> = Union extends unknown ? (string extends keyof Union ? never : Union) : never;
type MemberName<Union> = Union extends unknown ? keyof Union : never;
type Member<Union, Name extends PropertyKey> = Union extends unknown
  ? Union[Name & keyof Union]
  : never;

/** A union as one object that may lack any member but its tag, as in an imported log it may. */
type Loose<Union, Tag extends string> = Record<Tag, string> & {
  [Name in Exclude<MemberName<Known<Union>>, Tag>]?: Member<Known<Union>, Name>;
};

type AttemptStats = Schemas["AttemptStats"];
type Block = Loose<Schemas["Block"], "type">;
type Brief = Schemas["Brief"];
type Chunk = Omit<Loose<Schemas["Chunk"], "type">, "reason"> & {
  reason?: Loose<Schemas["FinishReason"], "kind">;
};
type Failure = Schemas["Failure"];
type Frame = Schemas["MuxFrame"] | Schemas["ListFrame"];
type ImportOutcome = Schemas["ImportOutcome"];
type LiveFrame = Schemas["AttemptFrame"];
type Mode = Schemas["Mode"];
type Settings = Schemas["Settings"];
type StreamRecord = Schemas["Record"];
type Details = Schemas["Details"];
type Info = Schemas["Info"];
type Waiting = Schemas["Waiting"];
type WaitingCall = Schemas["WaitingCall"];

/** An imported log may hold any data at all. */
type LogEvent = Pick<Schemas["UnknownEvent"], "type" | "seq" | "time" | "surfaceOp"> & {
  data?: any;
};

// The rest are the page's own.

interface TimedChunk {
  time: number;
  chunk: Chunk;
}

/** What the page needs to draw one event. */
interface Content {
  event: LogEvent;
  /** Of its message or its summary, or what a failed attempt had said. */
  blocks: Block[];
  model?: string;
  /** The Markdown among the blocks, rendered. */
  html: Map<string, string>;
}

/** A prompt that is being written. */
interface Draft {
  text: string;
  files: File[];
}

type Child = Node | string | false | null | undefined;

/** One child of a list. It is built again only when one of its inputs has changed. */
interface Part {
  key: unknown;
  inputs?: unknown[];
  build(): HTMLElement;
}
