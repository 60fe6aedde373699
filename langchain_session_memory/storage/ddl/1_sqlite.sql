CREATE TABLE sm_migrations (version INTEGER NOT NULL, name TEXT NOT NULL, PRIMARY KEY (version));
CREATE TABLE sm_sessions ("key" INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL,
  user_id TEXT, title BLOB, title_node INTEGER NOT NULL, epoch BIGINT NOT NULL,
  last_node INTEGER NOT NULL, checkpoint TEXT, leaf INTEGER NOT NULL, overlays BLOB NOT NULL,
  message_count INTEGER NOT NULL, erased BOOLEAN NOT NULL, unindexed BOOLEAN NOT NULL,
  created_at BIGINT NOT NULL, updated_at BIGINT NOT NULL, UNIQUE (id));
CREATE INDEX sm_sessions_user ON sm_sessions (user_id);
CREATE TABLE sm_blobs (session BIGINT NOT NULL, digest TEXT NOT NULL, kind TEXT NOT NULL,
  message_id TEXT, content TEXT, data BLOB NOT NULL, PRIMARY KEY (session, digest));
CREATE TABLE sm_nodes (session BIGINT NOT NULL, seq INTEGER NOT NULL, parent INTEGER NOT NULL,
  run INTEGER NOT NULL, depth INTEGER NOT NULL, body TEXT NOT NULL, latest TEXT NOT NULL,
  message_id TEXT, hidden BOOLEAN NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (session,
  seq)) WITHOUT ROWID;
CREATE INDEX sm_nodes_branch ON sm_nodes (session, parent, run) WHERE run = seq;
CREATE INDEX sm_nodes_message ON sm_nodes (session, message_id) WHERE message_id IS NOT NULL;
CREATE TABLE sm_revisions (session BIGINT NOT NULL, seq INTEGER NOT NULL, number INTEGER NOT NULL,
  body TEXT NOT NULL, PRIMARY KEY (session, seq, number)) WITHOUT ROWID;
CREATE TABLE sm_checkpoints (session BIGINT NOT NULL, ns TEXT NOT NULL, id TEXT NOT NULL,
  parent TEXT, source TEXT, run_id TEXT, leaf INTEGER NOT NULL, overlays BLOB NOT NULL,
  channels TEXT NOT NULL, outside BOOLEAN NOT NULL, pruned BOOLEAN NOT NULL, data BLOB NOT NULL,
  PRIMARY KEY (session, ns, id)) WITHOUT ROWID;
CREATE INDEX sm_checkpoints_run ON sm_checkpoints (run_id) WHERE run_id IS NOT NULL;
CREATE TABLE sm_writes (session BIGINT NOT NULL, ns TEXT NOT NULL, checkpoint TEXT NOT NULL,
  task_id TEXT NOT NULL, idx INTEGER NOT NULL, task_path TEXT NOT NULL, channel TEXT NOT NULL,
  data BLOB NOT NULL, PRIMARY KEY (session, ns, checkpoint, task_id, idx)) WITHOUT ROWID;
CREATE TABLE sm_summaries (session BIGINT NOT NULL, last INTEGER NOT NULL, first INTEGER NOT NULL,
  width INTEGER NOT NULL, body TEXT NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (session,
  last, first)) WITHOUT ROWID;
CREATE TABLE sm_prompts (session BIGINT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (session));
CREATE TABLE sm_blocks ("key" INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, scope TEXT NOT NULL,
  owner TEXT NOT NULL, label TEXT NOT NULL, leased_until BIGINT NOT NULL,
  unindexed BOOLEAN NOT NULL);
CREATE UNIQUE INDEX sm_blocks_name ON sm_blocks (scope, owner, label);
CREATE TABLE sm_block_revisions (block BIGINT NOT NULL, number INTEGER NOT NULL,
  call TEXT NOT NULL, message_id TEXT, anchor INTEGER, data BLOB NOT NULL,
  created_at BIGINT NOT NULL, PRIMARY KEY (block, number));
CREATE UNIQUE INDEX sm_block_revisions_call ON sm_block_revisions (block, call);
CREATE TABLE sm_entries (block BIGINT NOT NULL, number INTEGER NOT NULL, "key" TEXT NOT NULL,
  description BLOB NOT NULL, data BLOB NOT NULL, PRIMARY KEY (block, number));
CREATE UNIQUE INDEX sm_entries_key ON sm_entries (block, "key");
CREATE VIRTUAL TABLE sm_message_index USING fts5(terms, tokenize='ascii', detail='none',
  columnsize=0);
CREATE VIRTUAL TABLE sm_entry_index USING fts5(terms, tokenize='ascii', detail='none',
  columnsize=0);
