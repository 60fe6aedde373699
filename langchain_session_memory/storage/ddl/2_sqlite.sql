ALTER TABLE sm_sessions ADD COLUMN clears BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN lease BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN lease_until BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN stopping BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN era BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN metadata BLOB;
ALTER TABLE sm_sessions ADD COLUMN version BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN erasures INTEGER DEFAULT '0' NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN last_call BIGINT DEFAULT 0 NOT NULL;
DROP TABLE IF EXISTS sm_message_index;
DROP TABLE IF EXISTS sm_entry_index;
ALTER TABLE sm_nodes RENAME TO sm_v1_nodes;
ALTER TABLE sm_checkpoints RENAME TO sm_v1_checkpoints;
ALTER TABLE sm_writes RENAME TO sm_v1_writes;
DROP INDEX sm_nodes_branch;
DROP INDEX sm_nodes_message;
DROP INDEX sm_checkpoints_run;
ALTER TABLE sm_blocks RENAME COLUMN unindexed TO index_failed;
CREATE INDEX sm_sessions_owned ON sm_sessions (user_id, updated_at, "key");
CREATE INDEX sm_sessions_recent ON sm_sessions (updated_at, "key");
CREATE TABLE sm_nodes (session BIGINT NOT NULL, seq INTEGER NOT NULL, parent INTEGER NOT NULL,
  run INTEGER NOT NULL, depth INTEGER NOT NULL, body TEXT NOT NULL, latest TEXT, id_hash BIGINT,
  hidden BOOLEAN NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (session, seq)) WITHOUT ROWID;
CREATE INDEX sm_nodes_branch ON sm_nodes (session, parent, run) WHERE run = seq;
CREATE INDEX sm_nodes_message ON sm_nodes (session, id_hash) WHERE id_hash IS NOT NULL;
CREATE TABLE sm_node_metadata (session BIGINT NOT NULL, seq INTEGER NOT NULL, data BLOB NOT NULL,
  PRIMARY KEY (session, seq));
CREATE TABLE sm_tags (tag BIGINT NOT NULL, session BIGINT NOT NULL, PRIMARY KEY (tag,
  session)) WITHOUT ROWID;
CREATE INDEX sm_tags_session ON sm_tags (session);
CREATE TABLE sm_checkpoints (session BIGINT NOT NULL, ns TEXT NOT NULL, id BLOB NOT NULL,
  parent BLOB, source TEXT, run_id TEXT, leaf INTEGER NOT NULL, overlays BLOB NOT NULL,
  seeds TEXT NOT NULL, outside BOOLEAN NOT NULL, pruned BOOLEAN NOT NULL, data BLOB NOT NULL,
  era BIGINT DEFAULT 0 NOT NULL, PRIMARY KEY (session, ns, id)) WITHOUT ROWID;
CREATE INDEX sm_checkpoints_era ON sm_checkpoints (session, ns, era, id) WHERE era > 0;
CREATE INDEX sm_checkpoints_run ON sm_checkpoints (run_id) WHERE run_id IS NOT NULL;
CREATE TABLE sm_task_writes (session BIGINT NOT NULL, ns TEXT NOT NULL, checkpoint BLOB NOT NULL,
  task_id BLOB NOT NULL, idx INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (session, ns,
  checkpoint, task_id, idx)) WITHOUT ROWID;
CREATE TABLE sm_erasures (session BIGINT NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
  PRIMARY KEY (session, number));
CREATE TABLE sm_calls (session BIGINT NOT NULL, number INTEGER NOT NULL,
  created_at BIGINT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (session, number)) WITHOUT ROWID;
CREATE TABLE sm_call_parts (session BIGINT NOT NULL, digest BIGINT NOT NULL, data BLOB NOT NULL,
  PRIMARY KEY (session, digest));
CREATE TABLE sm_seals (session BIGINT NOT NULL, answer BIGINT NOT NULL, digest BIGINT NOT NULL,
  PRIMARY KEY (session, answer)) WITHOUT ROWID;
ALTER TABLE sm_blocks ADD COLUMN erasures INTEGER DEFAULT '0' NOT NULL;
CREATE TABLE sm_message_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BLOB NOT NULL, terms BLOB NOT NULL,
  PRIMARY KEY (shelf, first));
CREATE TABLE sm_message_vectors (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (shelf, item));
CREATE TABLE sm_entry_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
  stamp BIGINT NOT NULL, items BLOB NOT NULL, terms BLOB NOT NULL, PRIMARY KEY (shelf, first));
CREATE TABLE sm_entry_vectors (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (shelf, item));
CREATE TABLE sm_embedding_models ("key" INTEGER NOT NULL, name TEXT NOT NULL, probe BLOB NOT NULL,
  PRIMARY KEY ("key"));
CREATE TABLE sm_strays (name TEXT NOT NULL, PRIMARY KEY (name));
DROP INDEX sm_sessions_user;
