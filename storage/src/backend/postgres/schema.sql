-- Ids and names are bytea, since text refuses NUL. A `value` is postcard, and `bytes` are as the store gives them.

CREATE SEQUENCE dsh_numbers;

CREATE TABLE dsh_sessions (id bytea PRIMARY KEY, updated_at bigint NOT NULL, value bytea NOT NULL);
CREATE INDEX ON dsh_sessions (updated_at, id);
CREATE TABLE dsh_children (parent bytea, id bytea, PRIMARY KEY (parent, id));
-- A label is here as its hash.
CREATE TABLE dsh_labels (label bytea, id bytea, PRIMARY KEY (label, id));
CREATE TABLE dsh_active (id bytea PRIMARY KEY, value bytea);
CREATE TABLE dsh_deletions (at bigint PRIMARY KEY);

CREATE TABLE dsh_strands (id bigint PRIMARY KEY, base bigint, base_end bigint, session bytea);
CREATE INDEX ON dsh_strands (base, base_end) WHERE base IS NOT NULL;
CREATE TABLE dsh_staged (strand bigint PRIMARY KEY, at timestamptz NOT NULL DEFAULT now());
CREATE TABLE dsh_unsealed (strand bigint PRIMARY KEY, seq bigint NOT NULL, at timestamptz NOT NULL DEFAULT now());
-- A segment has either its bytes, or its place in a pack.
CREATE TABLE dsh_segments (
  strand bigint, first_seq bigint, pack bigint, end_seq bigint, plain_len bigint, bytes bytea,
  PRIMARY KEY (strand, first_seq)
);
CREATE TABLE dsh_packs (id bigint PRIMARY KEY, value bytea NOT NULL, bytes bytea NOT NULL);
CREATE TABLE dsh_scratch (strand bigint, number bigint, bytes bytea NOT NULL, PRIMARY KEY (strand, number));
CREATE TABLE dsh_checkpoints (strand bigint PRIMARY KEY, events bigint NOT NULL, bytes bytea NOT NULL);
CREATE TABLE dsh_tallies (strand bigint PRIMARY KEY, bytes bytea NOT NULL);
CREATE TABLE dsh_fingerprints (strand bigint, seq bigint, fingerprint bytea, PRIMARY KEY (strand, seq, fingerprint));
CREATE INDEX ON dsh_fingerprints (fingerprint);

CREATE TABLE dsh_blobs (id bytea PRIMARY KEY, bytes bytea NOT NULL);
CREATE TABLE dsh_uses (strand bigint, blob bytea, first_seq bigint NOT NULL, PRIMARY KEY (strand, blob));
CREATE INDEX ON dsh_uses (blob);

-- `owner` is empty for nobody's open rows, and null for nobody's closed ones.
CREATE TABLE dsh_ledger (day bigint, id bigint, owner bytea, value bytea NOT NULL, PRIMARY KEY (day, id));
CREATE INDEX ON dsh_ledger (owner, day);
CREATE TABLE dsh_grants (owner bytea, digest bytea, expires_at bigint, bytes bytea NOT NULL, PRIMARY KEY (owner, digest, expires_at));
CREATE TABLE dsh_tombstones (fingerprint bytea PRIMARY KEY);
CREATE TABLE dsh_stamps (file bigint PRIMARY KEY, stamp bigint NOT NULL);

CREATE TABLE dsh_nodes (
  id bigint PRIMARY KEY, url bytea NOT NULL, secret bytea NOT NULL, is_temporary boolean NOT NULL, expires timestamptz NOT NULL
);
CREATE TABLE dsh_claims (id bytea PRIMARY KEY, node bigint NOT NULL, epoch bigint NOT NULL);
CREATE TABLE dsh_duties (name bytea PRIMARY KEY, process bigint NOT NULL, expires timestamptz NOT NULL);
-- The last transaction of each writing thread, by which it learns the fate of one whose reply was lost.
CREATE TABLE dsh_writers (id bigint PRIMARY KEY, last bigint NOT NULL, at timestamptz NOT NULL DEFAULT now());

-- These are compressed already.
ALTER TABLE dsh_segments ALTER bytes SET STORAGE EXTERNAL;
ALTER TABLE dsh_packs ALTER bytes SET STORAGE EXTERNAL;
ALTER TABLE dsh_blobs ALTER bytes SET STORAGE EXTERNAL;

-- The planner's samples of a column would outlive an erasure. Primary keys serve without them.
DO $$ DECLARE it record; BEGIN
  FOR it IN SELECT attrelid::regclass AS name, attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE atttypid = 'bytea'::regtype AND relkind = 'r' AND relname ~ '^dsh_[a-z]+$'
    AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'dsh_schema'::regclass)
  LOOP
    EXECUTE format('ALTER TABLE %s ALTER %I SET STATISTICS 0', it.name, it.attname);
  END LOOP;
END $$;
