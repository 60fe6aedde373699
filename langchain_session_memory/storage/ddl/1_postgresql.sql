CREATE TABLE {schema}sm_migrations (version INTEGER NOT NULL, name TEXT NOT NULL,
  PRIMARY KEY (version));
CREATE TABLE {schema}sm_sessions (key BIGSERIAL NOT NULL, id TEXT COLLATE "C" NOT NULL,
  user_id TEXT COLLATE "C", title BYTEA, title_node INTEGER NOT NULL, epoch BIGINT NOT NULL,
  last_node INTEGER NOT NULL, checkpoint TEXT COLLATE "C", leaf INTEGER NOT NULL,
  overlays BYTEA NOT NULL, message_count INTEGER NOT NULL, erased BOOLEAN NOT NULL,
  unindexed BOOLEAN NOT NULL, created_at BIGINT NOT NULL, updated_at BIGINT NOT NULL,
  PRIMARY KEY (key), UNIQUE (id));
CREATE INDEX sm_sessions_user ON {schema}sm_sessions (user_id);
CREATE TABLE {schema}sm_blobs (session BIGINT NOT NULL, digest TEXT COLLATE "C" NOT NULL,
  kind TEXT COLLATE "C" NOT NULL, message_id TEXT COLLATE "C", content TEXT COLLATE "C",
  data BYTEA NOT NULL, PRIMARY KEY (session, digest));
CREATE TABLE {schema}sm_nodes (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  parent INTEGER NOT NULL, run INTEGER NOT NULL, depth INTEGER NOT NULL,
  body TEXT COLLATE "C" NOT NULL, latest TEXT COLLATE "C" NOT NULL, message_id TEXT COLLATE "C",
  hidden BOOLEAN NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (session, seq));
CREATE INDEX sm_nodes_branch ON {schema}sm_nodes (session, parent, run) WHERE run = seq;
CREATE INDEX sm_nodes_message ON {schema}sm_nodes (session,
  message_id) WHERE message_id IS NOT NULL;
CREATE TABLE {schema}sm_revisions (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  number INTEGER NOT NULL, body TEXT COLLATE "C" NOT NULL, PRIMARY KEY (session, seq, number));
CREATE TABLE {schema}sm_checkpoints (session BIGINT NOT NULL, ns TEXT COLLATE "C" NOT NULL,
  id TEXT COLLATE "C" NOT NULL, parent TEXT COLLATE "C", source TEXT COLLATE "C",
  run_id TEXT COLLATE "C", leaf INTEGER NOT NULL, overlays BYTEA NOT NULL, channels TEXT NOT NULL,
  outside BOOLEAN NOT NULL, pruned BOOLEAN NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (session,
  ns, id));
CREATE INDEX sm_checkpoints_run ON {schema}sm_checkpoints (run_id) WHERE run_id IS NOT NULL;
CREATE TABLE {schema}sm_writes (session BIGINT NOT NULL, ns TEXT COLLATE "C" NOT NULL,
  checkpoint TEXT COLLATE "C" NOT NULL, task_id TEXT COLLATE "C" NOT NULL, idx INTEGER NOT NULL,
  task_path TEXT COLLATE "C" NOT NULL, channel TEXT COLLATE "C" NOT NULL, data BYTEA NOT NULL,
  PRIMARY KEY (session, ns, checkpoint, task_id, idx));
CREATE TABLE {schema}sm_summaries (session BIGINT NOT NULL, last INTEGER NOT NULL,
  first INTEGER NOT NULL, width INTEGER NOT NULL, body TEXT COLLATE "C" NOT NULL,
  created_at BIGINT NOT NULL, PRIMARY KEY (session, last, first));
CREATE TABLE {schema}sm_prompts (session BIGINT NOT NULL, data BYTEA NOT NULL,
  PRIMARY KEY (session));
CREATE TABLE {schema}sm_blocks (key BIGSERIAL NOT NULL, scope TEXT COLLATE "C" NOT NULL,
  owner TEXT COLLATE "C" NOT NULL, label TEXT COLLATE "C" NOT NULL, leased_until BIGINT NOT NULL,
  unindexed BOOLEAN NOT NULL, PRIMARY KEY (key));
CREATE UNIQUE INDEX sm_blocks_name ON {schema}sm_blocks (scope, owner, label);
CREATE TABLE {schema}sm_block_revisions (block BIGINT NOT NULL, number INTEGER NOT NULL,
  call TEXT COLLATE "C" NOT NULL, message_id TEXT COLLATE "C", anchor INTEGER,
  data BYTEA NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (block, number));
CREATE UNIQUE INDEX sm_block_revisions_call ON {schema}sm_block_revisions (block, call);
CREATE TABLE {schema}sm_entries (block BIGINT NOT NULL, number INTEGER NOT NULL,
  key TEXT COLLATE "C" NOT NULL, description BYTEA NOT NULL, data BYTEA NOT NULL,
  PRIMARY KEY (block, number));
CREATE UNIQUE INDEX sm_entries_key ON {schema}sm_entries (block, key);
CREATE TABLE {schema}sm_message_index (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  terms TEXT NOT NULL,
  lexemes TSVECTOR NOT NULL GENERATED ALWAYS AS (array_to_tsvector(string_to_array(terms,
  ' '))) STORED, PRIMARY KEY (shelf, item));
CREATE INDEX sm_message_index_lexemes ON {schema}sm_message_index USING gin (lexemes);
CREATE TABLE {schema}sm_entry_index (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  terms TEXT NOT NULL,
  lexemes TSVECTOR NOT NULL GENERATED ALWAYS AS (array_to_tsvector(string_to_array(terms,
  ' '))) STORED, PRIMARY KEY (shelf, item));
CREATE INDEX sm_entry_index_lexemes ON {schema}sm_entry_index USING gin (lexemes);
