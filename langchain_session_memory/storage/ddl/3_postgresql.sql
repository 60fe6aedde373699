ALTER TABLE {schema}sm_sessions ADD COLUMN secret BYTEA;
CREATE TABLE {schema}sm_quotes (session BIGINT NOT NULL, source TEXT COLLATE "C" NOT NULL,
  PRIMARY KEY (session, source));
CREATE INDEX sm_quotes_source ON {schema}sm_quotes (source);
ALTER TABLE {schema}sm_sessions ADD COLUMN quotes_recorded BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX sm_sessions_unrecorded ON {schema}sm_sessions (user_id) WHERE NOT quotes_recorded;
CREATE TABLE {schema}sm_message_claims (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, failures INTEGER NOT NULL, until BIGINT NOT NULL,
  PRIMARY KEY (shelf, item));
CREATE TABLE {schema}sm_entry_claims (shelf BIGINT NOT NULL, item INTEGER NOT NULL,
  model INTEGER NOT NULL, failures INTEGER NOT NULL, until BIGINT NOT NULL,
  PRIMARY KEY (shelf, item));
ALTER TABLE {schema}sm_sessions ADD COLUMN group_values TEXT COLLATE "C" DEFAULT '' NOT NULL;
CREATE TABLE {schema}sm_groups (session BIGINT NOT NULL, name TEXT COLLATE "C" NOT NULL,
  value TEXT COLLATE "C" NOT NULL, updated_at BIGINT NOT NULL, PRIMARY KEY (session, name));
CREATE INDEX sm_groups_recent ON {schema}sm_groups (name, value, updated_at, session);
CREATE TABLE {schema}sm_items (id BIGSERIAL NOT NULL, namespace TEXT COLLATE "C" NOT NULL,
  "key" TEXT COLLATE "C" NOT NULL, user_id TEXT COLLATE "C" NOT NULL,
  group_values TEXT COLLATE "C" NOT NULL, version BIGINT NOT NULL, created_at BIGINT NOT NULL,
  updated_at BIGINT NOT NULL, ttl BIGINT, expires_at BIGINT, vectors BYTEA, data BYTEA NOT NULL,
  PRIMARY KEY (id));
CREATE UNIQUE INDEX sm_items_key ON {schema}sm_items (namespace, "key");
CREATE INDEX sm_items_owned ON {schema}sm_items (user_id, group_values, namespace);
CREATE INDEX sm_items_expiring ON {schema}sm_items (expires_at) WHERE expires_at IS NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN privacy BIGINT DEFAULT 0 NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN is_read BOOLEAN DEFAULT FALSE NOT NULL;
CREATE TABLE {schema}sm_facts (id TEXT COLLATE "C" NOT NULL, user_id TEXT COLLATE "C" NOT NULL,
  group_values TEXT COLLATE "C" NOT NULL, replaces TEXT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (id));
CREATE INDEX sm_facts_owned ON {schema}sm_facts (user_id);
CREATE TABLE {schema}sm_fact_sources (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  body TEXT COLLATE "C" NOT NULL, fact TEXT COLLATE "C" NOT NULL, live BOOLEAN NOT NULL,
  "first" INTEGER NOT NULL, "last" INTEGER NOT NULL, created_at BIGINT NOT NULL,
  PRIMARY KEY (session, seq, body, fact));
CREATE INDEX sm_fact_sources_fact ON {schema}sm_fact_sources (fact);
CREATE TABLE {schema}sm_readings (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  body TEXT COLLATE "C" NOT NULL, PRIMARY KEY (session, seq, body));
CREATE TABLE {schema}sm_unread (session BIGINT NOT NULL, user_id TEXT COLLATE "C" NOT NULL,
  "after" INTEGER NOT NULL, written_at BIGINT NOT NULL, failures INTEGER NOT NULL,
  failed INTEGER NOT NULL, rest_until BIGINT NOT NULL, PRIMARY KEY (session));
CREATE INDEX sm_unread_owned ON {schema}sm_unread (user_id);
CREATE TABLE {schema}sm_learners (user_id TEXT COLLATE "C" NOT NULL, erasures BIGINT NOT NULL,
  version BIGINT NOT NULL, lease BIGINT NOT NULL, lease_until BIGINT NOT NULL,
  PRIMARY KEY (user_id));
CREATE TABLE {schema}sm_private (session BIGINT NOT NULL, seq INTEGER NOT NULL,
  forgotten BOOLEAN NOT NULL, cues BYTEA, PRIMARY KEY (session, seq));
CREATE TABLE {schema}sm_notes (session BIGINT NOT NULL, name BIGINT NOT NULL, data BYTEA NOT NULL,
  PRIMARY KEY (session, name));
CREATE TABLE {schema}sm_waiters (session BIGINT NOT NULL, token BIGINT NOT NULL,
  arrived BIGINT NOT NULL, interrupts BOOLEAN NOT NULL, until BIGINT NOT NULL,
  PRIMARY KEY (session, token));
DROP TABLE IF EXISTS {schema}sm_message_index;
CREATE TABLE {schema}sm_message_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BYTEA NOT NULL, terms BYTEA NOT NULL,
  PRIMARY KEY (shelf, first));
DROP TABLE IF EXISTS {schema}sm_entry_index;
CREATE TABLE {schema}sm_entry_index (shelf BIGINT NOT NULL, first INTEGER NOT NULL,
  last INTEGER NOT NULL, stamp BIGINT NOT NULL, items BYTEA NOT NULL, terms BYTEA NOT NULL,
  PRIMARY KEY (shelf, first));
ALTER TABLE {schema}sm_sessions ADD COLUMN is_counted BOOLEAN DEFAULT FALSE NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN failed BOOLEAN DEFAULT FALSE NOT NULL;
ALTER TABLE {schema}sm_sessions ADD COLUMN most_kept INTEGER DEFAULT 2147483647 NOT NULL;
CREATE INDEX sm_sessions_uncounted ON {schema}sm_sessions (user_id)
  WHERE NOT is_counted AND last_call > 0;
CREATE INDEX sm_sessions_failed ON {schema}sm_sessions (updated_at, key) WHERE failed;
CREATE INDEX sm_sessions_kept ON {schema}sm_sessions (most_kept);
ALTER TABLE {schema}sm_node_metadata ADD COLUMN tags TEXT;
CREATE TABLE {schema}sm_usage (scope TEXT COLLATE "C" NOT NULL, owner TEXT COLLATE "C" NOT NULL,
  created_at BIGINT NOT NULL, call INTEGER NOT NULL, names BYTEA NOT NULL,
  input_tokens BIGINT, output_tokens BIGINT, total_tokens BIGINT,
  cache_read BIGINT, cache_creation BIGINT, input_audio BIGINT, output_audio BIGINT,
  reasoning BIGINT, other TEXT, PRIMARY KEY (scope, owner, created_at, call));
