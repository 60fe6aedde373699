ALTER TABLE sm_sessions ADD COLUMN secret BLOB;
CREATE TABLE sm_quotes (session BIGINT NOT NULL, source TEXT NOT NULL,
  PRIMARY KEY (session, source)) WITHOUT ROWID;
CREATE INDEX sm_quotes_source ON sm_quotes (source);
ALTER TABLE sm_sessions ADD COLUMN quotes_recorded BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX sm_sessions_unrecorded ON sm_sessions (user_id) WHERE NOT quotes_recorded;
CREATE TABLE sm_message_claims (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, failures INTEGER NOT NULL, until BIGINT NOT NULL,
  PRIMARY KEY (shelf, item)) WITHOUT ROWID;
CREATE TABLE sm_entry_claims (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, failures INTEGER NOT NULL, until BIGINT NOT NULL,
  PRIMARY KEY (shelf, item)) WITHOUT ROWID;
ALTER TABLE sm_sessions ADD COLUMN group_values TEXT DEFAULT '' NOT NULL;
CREATE TABLE sm_groups (session BIGINT NOT NULL, name TEXT NOT NULL,
  value TEXT NOT NULL, updated_at BIGINT NOT NULL, PRIMARY KEY (session, name)) WITHOUT ROWID;
CREATE INDEX sm_groups_recent ON sm_groups (name, value, updated_at, session);
CREATE TABLE sm_items (id INTEGER NOT NULL, namespace TEXT NOT NULL,
  "key" TEXT NOT NULL, user_id TEXT NOT NULL,
  group_values TEXT NOT NULL, version BIGINT NOT NULL, created_at BIGINT NOT NULL,
  updated_at BIGINT NOT NULL, ttl BIGINT, expires_at BIGINT, vectors BLOB, data BLOB NOT NULL,
  PRIMARY KEY (id));
CREATE UNIQUE INDEX sm_items_key ON sm_items (namespace, "key");
CREATE INDEX sm_items_owned ON sm_items (user_id, group_values, namespace);
CREATE INDEX sm_items_expiring ON sm_items (expires_at) WHERE expires_at IS NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN privacy BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN is_read BOOLEAN DEFAULT FALSE NOT NULL;
CREATE TABLE sm_facts (id TEXT NOT NULL, user_id TEXT NOT NULL,
  group_values TEXT NOT NULL, replaces TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (id));
CREATE INDEX sm_facts_owned ON sm_facts (user_id);
CREATE TABLE sm_fact_sources (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  body TEXT NOT NULL, fact TEXT NOT NULL, live BOOLEAN NOT NULL,
  "first" INTEGER NOT NULL, "last" INTEGER NOT NULL, created_at BIGINT NOT NULL,
  PRIMARY KEY (session, seq, body, fact)) WITHOUT ROWID;
CREATE INDEX sm_fact_sources_fact ON sm_fact_sources (fact);
CREATE TABLE sm_readings (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  body TEXT NOT NULL, PRIMARY KEY (session, seq, body)) WITHOUT ROWID;
CREATE TABLE sm_unread (session BIGINT NOT NULL, user_id TEXT NOT NULL,
  "after" INTEGER NOT NULL, written_at BIGINT NOT NULL, failures INTEGER NOT NULL,
  failed INTEGER NOT NULL, rest_until BIGINT NOT NULL, PRIMARY KEY (session)) WITHOUT ROWID;
CREATE INDEX sm_unread_owned ON sm_unread (user_id);
CREATE TABLE sm_learners (user_id TEXT NOT NULL, erasures BIGINT NOT NULL,
  version BIGINT NOT NULL, lease BIGINT NOT NULL, lease_until BIGINT NOT NULL,
  PRIMARY KEY (user_id)) WITHOUT ROWID;
CREATE TABLE sm_private (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  forgotten BOOLEAN NOT NULL, cues BLOB, PRIMARY KEY (session, seq)) WITHOUT ROWID;
CREATE TABLE sm_notes (session BIGINT NOT NULL, name BIGINT NOT NULL, data BLOB NOT NULL,
  PRIMARY KEY (session, name));
CREATE TABLE sm_waiters (session BIGINT NOT NULL, token BIGINT NOT NULL,
  arrived BIGINT NOT NULL, interrupts BOOLEAN NOT NULL, until BIGINT NOT NULL,
  PRIMARY KEY (session, token)) WITHOUT ROWID;
DROP TABLE IF EXISTS sm_message_index;
CREATE TABLE sm_message_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BLOB NOT NULL, terms BLOB NOT NULL,
  PRIMARY KEY (shelf, first));
DROP TABLE IF EXISTS sm_entry_index;
CREATE TABLE sm_entry_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BLOB NOT NULL, terms BLOB NOT NULL,
  PRIMARY KEY (shelf, first));
ALTER TABLE sm_sessions ADD COLUMN is_counted BOOLEAN DEFAULT FALSE NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN failed BOOLEAN DEFAULT FALSE NOT NULL;
ALTER TABLE sm_sessions ADD COLUMN most_kept INTEGER DEFAULT 2147483647 NOT NULL;
CREATE INDEX sm_sessions_uncounted ON sm_sessions (user_id)
  WHERE NOT is_counted AND last_call > 0;
CREATE INDEX sm_sessions_failed ON sm_sessions (updated_at, "key") WHERE failed;
CREATE INDEX sm_sessions_kept ON sm_sessions (most_kept);
ALTER TABLE sm_node_metadata ADD COLUMN tags TEXT;
CREATE TABLE sm_usage (scope TEXT NOT NULL, owner TEXT NOT NULL,
  created_at BIGINT NOT NULL, call INTEGER NOT NULL, names BLOB NOT NULL,
  input_tokens BIGINT, output_tokens BIGINT, total_tokens BIGINT,
  cache_read BIGINT, cache_creation BIGINT, input_audio BIGINT, output_audio BIGINT,
  reasoning BIGINT, other TEXT, PRIMARY KEY (scope, owner, created_at, call)) WITHOUT ROWID;
