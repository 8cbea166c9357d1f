// The shapes that the service sends. Only the type checker reads this file.

interface Block {
  type: string;
  text?: string;
  id?: string;
  name?: string;
  arguments?: string;
  attachment?: { attachmentId: string; name?: string; width?: number; height?: number };
  toolCallId?: string;
  content?: Block[];
  isError?: boolean;
}

interface Failure {
  code: string;
  message: string;
}

interface Chunk {
  type: string;
  index?: number;
  blockType?: string;
  text?: string;
  id?: string;
  name?: string;
  argumentsDelta?: string;
  block?: Block;
  reason?: { kind: string; failure?: Failure };
}

interface TimedChunk {
  time: number;
  chunk: Chunk;
}

type StreamRecord =
  | ({ type: "chunk" } & TimedChunk)
  | {
      type: "text-chunks" | "reasoning-chunks" | "tool-call-chunks";
      time0: number;
      index: number;
      dt: number[];
      texts?: string[];
      args?: string[];
      id?: string;
      name?: string;
    };

/** An imported log may hold any data at all. */
interface LogEvent {
  type: string;
  seq: number;
  time: number;
  data: any;
  surfaceOp?: unknown;
}

type Role = "system" | "user" | "context" | "assistant" | "tool";

interface Message {
  role: Role;
  content: Block[];
  callId?: string;
  isError?: boolean;
  rpcId?: string;
}

type Mode = "queue" | "steer";

interface WaitingCall {
  callId: string;
  name: string;
  arguments: string;
  needs: "result" | "approval";
}

interface Waiting {
  calls: WaitingCall[];
  prompts: { promptId: string; rpcId?: string; mode: Mode; preview: string }[];
}

interface LiveFrame {
  type: "start" | "chunks" | "end";
  attemptId: string;
  index: number;
  stream: StreamRecord[];
  outcome: { kind: string };
}

type Frame = { sessionId: string } & (
  | { type: "session/event"; event: LogEvent }
  | {
      type: "session/subscribed";
      lastSeq: number;
      running: boolean;
      waiting: Waiting;
      activeAttempt?: { attemptId: string; stream: StreamRecord[] };
    }
  | { type: "session/waiting"; waiting: Waiting }
  | { type: "assistant/stream"; frame: LiveFrame }
  | { type: "stream/error"; error: Failure }
  | { type: "host/session-status"; running: boolean }
  | {
      type:
        | "session/removed"
        | "host/session-added"
        | "host/session-updated"
        | "host/session-removed"
        | "host/reset";
    }
);

interface Summary {
  sessionId: string;
  title?: string;
  updatedAt: number;
  running: boolean;
  version: number;
  damaged?: boolean;
}

type Settings = Record<string, string | number | null | undefined>;

interface AttemptStats {
  seq: number;
  turn: number;
  step: number;
  outcome: string;
  failure?: Failure;
  deltas: number;
  stepStartedAt: number;
  firstDeltaMs: number | null;
  firstTextMs: number | null;
  endMs: number;
}

interface ImportOutcome {
  sessionId?: string;
  status: string;
  error?: string;
  notes?: string[];
}

/** What each method that the page reads from gives. */
interface Values {
  "session.create": { sessionId: string };
  "session.fork": { sessionId: string };
  "session.get": Summary & { settings: Settings };
  "session.list": { items: Summary[]; nextCursor?: string };
  "session.history": {
    events: { event: LogEvent }[];
    hasMore: boolean;
    firstSeq: number;
    lastSeq: number;
  };
  "session.replay": { turn: number; step: number; stream: StreamRecord[] };
  "session.stats": { lastSeq: number; attempts: AttemptStats[] } & Record<string, number>;
  "provider.list": {
    defaultProvider: string;
    providers: { name: string; models: string[]; ready: boolean }[];
  };
  "markdown.render": { documents: { html: string; length: number }[] };
  "session.prompt": unknown;
  "session.cancel": unknown;
  "session.configure": unknown;
  "session.rename": unknown;
  "session.delete": unknown;
  "session.approve": unknown;
  "session.toolResult": unknown;
  "session.withdraw": unknown;
}
