ALTER TABLE {schema}sm_sessions ADD COLUMN clears BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN lease BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN lease_until BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN stopping BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN era BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN metadata BYTEA;
ALTER TABLE {schema}sm_sessions ADD COLUMN version BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN erasures INTEGER DEFAULT '0' NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN last_call BIGINT DEFAULT 0 NOT NULL;
DROP TABLE IF EXISTS {schema}sm_message_index;
DROP TABLE IF EXISTS {schema}sm_entry_index;
ALTER TABLE {schema}sm_nodes RENAME TO sm_v1_nodes;
ALTER TABLE {schema}sm_checkpoints RENAME TO sm_v1_checkpoints;
ALTER TABLE {schema}sm_writes RENAME TO sm_v1_writes;
DROP INDEX {schema}sm_nodes_branch;
DROP INDEX {schema}sm_nodes_message;
DROP INDEX {schema}sm_checkpoints_run;
ALTER TABLE {schema}sm_blocks RENAME COLUMN unindexed TO index_failed;
ALTER INDEX {schema}sm_nodes_pkey RENAME TO sm_v1_nodes_pkey;
ALTER INDEX {schema}sm_checkpoints_pkey RENAME TO sm_v1_checkpoints_pkey;
CREATE INDEX sm_sessions_owned ON {schema}sm_sessions (user_id, updated_at, key);
CREATE INDEX sm_sessions_recent ON {schema}sm_sessions (updated_at, key);
CREATE TABLE {schema}sm_nodes (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  parent INTEGER NOT NULL, run INTEGER NOT NULL, depth INTEGER NOT NULL,
  body TEXT COLLATE "C" NOT NULL, latest TEXT COLLATE "C", id_hash BIGINT,
  hidden BOOLEAN NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (session, seq));
CREATE INDEX sm_nodes_branch ON {schema}sm_nodes (session, parent, run) WHERE run = seq;
CREATE INDEX sm_nodes_message ON {schema}sm_nodes (session, id_hash) WHERE id_hash IS NOT NULL;
CREATE TABLE {schema}sm_node_metadata (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  data BYTEA NOT NULL, PRIMARY KEY (session, seq));
CREATE TABLE {schema}sm_tags (tag BIGINT NOT NULL, session BIGINT NOT NULL, PRIMARY KEY (tag,
  session));
CREATE INDEX sm_tags_session ON {schema}sm_tags (session);
CREATE TABLE {schema}sm_checkpoints (session BIGINT NOT NULL, ns TEXT COLLATE "C" NOT NULL,
  id BYTEA NOT NULL, parent BYTEA, source TEXT COLLATE "C", run_id TEXT COLLATE "C",
  leaf INTEGER NOT NULL, overlays BYTEA NOT NULL, seeds TEXT NOT NULL, outside BOOLEAN NOT NULL,
  pruned BOOLEAN NOT NULL, data BYTEA NOT NULL, era BIGINT DEFAULT 0 NOT NULL,
  PRIMARY KEY (session, ns, id));
CREATE INDEX sm_checkpoints_era ON {schema}sm_checkpoints (session, ns, era, id) WHERE era > 0;
CREATE INDEX sm_checkpoints_run ON {schema}sm_checkpoints (run_id) WHERE run_id IS NOT NULL;
CREATE TABLE {schema}sm_task_writes (session BIGINT NOT NULL, ns TEXT COLLATE "C" NOT NULL,
  checkpoint BYTEA NOT NULL, task_id BYTEA NOT NULL, idx INTEGER NOT NULL, data BYTEA NOT NULL,
  PRIMARY KEY (session, ns, checkpoint, task_id, idx));
CREATE TABLE {schema}sm_erasures (session BIGINT NOT NULL, number INTEGER NOT NULL,
  data BYTEA NOT NULL, PRIMARY KEY (session, number));
CREATE TABLE {schema}sm_calls (session BIGINT NOT NULL, number INTEGER NOT NULL,
  created_at BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (session, number));
CREATE TABLE {schema}sm_call_parts (session BIGINT NOT NULL, digest BIGINT NOT NULL,
  data BYTEA NOT NULL, PRIMARY KEY (session, digest));
CREATE TABLE {schema}sm_seals (session BIGINT NOT NULL, answer BIGINT NOT NULL,
  digest BIGINT NOT NULL, PRIMARY KEY (session, answer));
ALTER TABLE {schema}sm_blocks ADD COLUMN erasures INTEGER DEFAULT '0' NOT NULL;
CREATE TABLE {schema}sm_message_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BYTEA NOT NULL, terms BYTEA NOT NULL,
  PRIMARY KEY (shelf, first));
CREATE TABLE {schema}sm_message_vectors (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (shelf, item));
CREATE TABLE {schema}sm_entry_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BYTEA NOT NULL, terms BYTEA NOT NULL,
  PRIMARY KEY (shelf, first));
CREATE TABLE {schema}sm_entry_vectors (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (shelf, item));
CREATE TABLE {schema}sm_embedding_models (key INTEGER NOT NULL, name TEXT NOT NULL,
  probe BYTEA NOT NULL, PRIMARY KEY (key));
DROP INDEX {schema}sm_sessions_user;
