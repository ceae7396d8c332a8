BEGIN TRANSACTION;
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('fc893410-bb8b-4f0f-9e8d-a0977d3b2529','jobs-v1',1798191774000,1798191774000,'enginehouse');
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE enginehouse_claims (
	subject TEXT NOT NULL, 
	holder TEXT NOT NULL, 
	PRIMARY KEY (subject)
);
INSERT INTO "enginehouse_claims" VALUES('ending/a7937b64b8caa58f0372','publish');
INSERT INTO "enginehouse_claims" VALUES('ending/9bd91e3d240dbab1d9ea','cancel');
CREATE TABLE enginehouse_format (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "enginehouse_format" VALUES(1);
CREATE TABLE enginehouse_workers (
	id TEXT NOT NULL, 
	beat BIGINT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
INSERT INTO "operation_outputs" VALUES('a7937b64b8caa58f0372',1,'run','{"type":"Result","artifact":{"name":"tiny","digest":"sha256:7751528823994dd55f365611b9be6d149e528fb93aa738254d0325cea3c21a4b","tags":["latest"],"manifest":{"format_version":1,"source":{"format":"hf","architecture":"llama","digest":"sha256:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810"},"options":{"backend":"native","dtype":"float32","max_virtual_tokens":4},"limits":{"max_batch_size":2048,"max_input_len":511,"max_output_len":511,"max_seq_len":512,"max_beam_width":1,"max_num_tokens":null,"tokens_per_block":null,"max_lora_rank":0,"lora_targets":[],"max_virtual_tokens":4},"target":null,"native_can_serve":true,"weights_digest":"sha256:0e27127f0e4d78e0828df627530cae4a9f34d0fd8afca078ce8c352aae13a20a","files":[{"path":"checkpoint/config.json","digest":"sha256:e4b7b83494d5d25a9332a9695e4b2b16405df47f8ba7c3afc003f25dfdb2deb4","size":740},{"path":"checkpoint/rank0.safetensors","digest":"sha256:b9b250a28253fccdf0ee07a9e5e85037fbdb015e055f6c3126579061b28021da","size":55360},{"path":"generation.json","digest":"sha256:8853be7e407433b22711b7c96a655ab4cf6388dd2f8daf82eb447ac24ad1be20","size":114},{"path":"source/config.json","digest":"sha256:44f16b1b608e5aed32b1c087148ffe7ea5d62d23dea11a9d5f5ddd0b7ab3472e","size":712},{"path":"source/generation_config.json","digest":"sha256:4d8a66f1023539bc9010a9571153c47367b3e58d6b9dca0c5b12ebe10846fc12","size":216},{"path":"tokenizer/tokenizer.json","digest":"sha256:2140715f219501398a67b7c5c2a534d14c0bb5d59cd89298aaf2e078b821b034","size":4617},{"path":"tokenizer/tokenizer_config.json","digest":"sha256:1cbfc34c3c3a1527f55996052bda1ae4785c364bec8a13b4fd5995fbbfa4a975","size":360}]},"origin":{"location":"upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","revision":""},"verification":{"kind":"compared","reason":"The artifact matches transformers in float32","backend":"native","positions":273,"max_error":3.129243850708008e-06,"top1_agreement":1.0,"loss":4.533334364545649e-14},"create_time":"2026-12-25T09:43:02.185464Z"},"cached":false,"unapplied_options":{}}',NULL,NULL,1798191775110,1798191782224,'portable_json','enginehouse',1798191782000);
INSERT INTO "operation_outputs" VALUES('88beeac2a20588c0fb05',1,'run','{"code":"INVALID_ARGUMENT","reason":"INVALID_OPTIONS","message":"The model cannot be built:\n- tp=3 does not divide the 4 attention heads\n- tp=3 does not divide the 16 units of the MLP\n- tp=3 must divide the 2 key-value heads or be a multiple of them"}',NULL,NULL,1798191782366,1798191782477,'portable_json','enginehouse',1798191782000);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('B863F4CB0DEBA06C0FD480193876D71C','builds',NULL,1,NULL,NULL,1,0,0.1,1798191774000,1798191774623,'enginehouse',NULL,NULL,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"fetch","message":"Fetching upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","attempt":1,"time":1798191775.300507}',0,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"convert","message":"Converting","attempt":1,"time":1798191781.7918744}',1,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"convert","message":"The backend is native: TensorRT-LLM is not installed","attempt":1,"time":1798191781.8048851}',2,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"verify","message":"Verifying","attempt":1,"time":1798191781.844311}',3,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"verify","message":"Running the artifact in the native executor","attempt":1,"time":1798191781.8484437}',4,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"verify","message":"Running the source model under transformers","attempt":1,"time":1798191781.919925}',5,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"verify","message":"The artifact matches transformers in float32","attempt":1,"time":1798191782.170066}',6,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"publish","message":"Publishing tiny:latest as sha256:7751528823994dd55f365611b9be6d149e528fb93aa738254d0325cea3c21a4b","attempt":1,"time":1798191782.1749575}',7,1,'portable_json');
INSERT INTO "streams" VALUES('a7937b64b8caa58f0372','events','{"type":"Event","stage":"publish","attempt":1,"time":1798191782.188339}',8,1,'portable_json');
INSERT INTO "streams" VALUES('88beeac2a20588c0fb05','events','{"type":"Event","stage":"fetch","message":"Fetching upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","attempt":1,"time":1798191782.3810146}',0,1,'portable_json');
INSERT INTO "streams" VALUES('88beeac2a20588c0fb05','events','{"type":"Event","stage":"convert","message":"Converting","attempt":1,"time":1798191782.4441566}',1,1,'portable_json');
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('a7937b64b8caa58f0372','{"namedArgs":{},"positionalArgs":[{"source":"upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","revision":"","name":"tiny:latest","options":{"max_virtual_tokens":4},"priority":0}]}',1798191774000);
INSERT INTO "workflow_input" VALUES('88beeac2a20588c0fb05','{"namedArgs":{},"positionalArgs":[{"source":"upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","revision":"","name":"tiny:latest","options":{"tp":3},"priority":0}]}',1798191782000);
INSERT INTO "workflow_input" VALUES('9bd91e3d240dbab1d9ea','{"namedArgs":{},"positionalArgs":[{"source":"upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","revision":"","name":"cancelled:latest","options":{},"priority":0}]}',1798191784000);
INSERT INTO "workflow_input" VALUES('ebc19dc17e1a46abcc3d','{"namedArgs":{},"positionalArgs":[{"source":"upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","revision":"","name":"queued:latest","options":{"dtype":"bfloat16"},"priority":0}]}',1798191784000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('a7937b64b8caa58f0372','{"type":"Result","artifact":{"name":"tiny","digest":"sha256:7751528823994dd55f365611b9be6d149e528fb93aa738254d0325cea3c21a4b","tags":["latest"],"manifest":{"format_version":1,"source":{"format":"hf","architecture":"llama","digest":"sha256:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810"},"options":{"backend":"native","dtype":"float32","max_virtual_tokens":4},"limits":{"max_batch_size":2048,"max_input_len":511,"max_output_len":511,"max_seq_len":512,"max_beam_width":1,"max_num_tokens":null,"tokens_per_block":null,"max_lora_rank":0,"lora_targets":[],"max_virtual_tokens":4},"target":null,"native_can_serve":true,"weights_digest":"sha256:0e27127f0e4d78e0828df627530cae4a9f34d0fd8afca078ce8c352aae13a20a","files":[{"path":"checkpoint/config.json","digest":"sha256:e4b7b83494d5d25a9332a9695e4b2b16405df47f8ba7c3afc003f25dfdb2deb4","size":740},{"path":"checkpoint/rank0.safetensors","digest":"sha256:b9b250a28253fccdf0ee07a9e5e85037fbdb015e055f6c3126579061b28021da","size":55360},{"path":"generation.json","digest":"sha256:8853be7e407433b22711b7c96a655ab4cf6388dd2f8daf82eb447ac24ad1be20","size":114},{"path":"source/config.json","digest":"sha256:44f16b1b608e5aed32b1c087148ffe7ea5d62d23dea11a9d5f5ddd0b7ab3472e","size":712},{"path":"source/generation_config.json","digest":"sha256:4d8a66f1023539bc9010a9571153c47367b3e58d6b9dca0c5b12ebe10846fc12","size":216},{"path":"tokenizer/tokenizer.json","digest":"sha256:2140715f219501398a67b7c5c2a534d14c0bb5d59cd89298aaf2e078b821b034","size":4617},{"path":"tokenizer/tokenizer_config.json","digest":"sha256:1cbfc34c3c3a1527f55996052bda1ae4785c364bec8a13b4fd5995fbbfa4a975","size":360}]},"origin":{"location":"upload:cfa3be2e79876387d88e241b536f2b98231d1e7160631dd906ea30f823355810","revision":""},"verification":{"kind":"compared","reason":"The artifact matches transformers in float32","backend":"native","positions":273,"max_error":3.129243850708008e-06,"top1_agreement":1.0,"loss":4.533334364545649e-14},"create_time":"2026-12-25T09:43:02.185464Z"},"cached":false,"unapplied_options":{}}',NULL,1798191782000);
INSERT INTO "workflow_output" VALUES('88beeac2a20588c0fb05',NULL,'{"name":"BuildFailed","message":"{\"code\":\"INVALID_ARGUMENT\",\"reason\":\"INVALID_OPTIONS\",\"message\":\"The model cannot be built:\\n- tp=3 does not divide the 4 attention heads\\n- tp=3 does not divide the 16 units of the MLP\\n- tp=3 must divide the 2 key-value heads or be a multiple of them\"}","code":null}',1798191782000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('a7937b64b8caa58f0372','SUCCESS','build',NULL,NULL,NULL,NULL,NULL,NULL,'f08d06b446ac4709a4d7d184801ac4a2',1798191774000,1798191782000,'jobs-v1',NULL,NULL,NULL,1,'builds',NULL,NULL,NULL,1798191775000,NULL,1001,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798191782000,'null',NULL,NULL,0,'enginehouse','983905bf-3c79-4739-9621-26ae9bdde5bd',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('88beeac2a20588c0fb05','ERROR','build',NULL,NULL,NULL,NULL,NULL,NULL,'f08d06b446ac4709a4d7d184801ac4a2',1798191782000,1798191782000,'jobs-v1',NULL,NULL,NULL,1,'builds',NULL,NULL,NULL,1798191782000,NULL,1001,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798191782000,'null',NULL,NULL,0,'enginehouse','df1d2202-bcac-4fd6-92e2-4ba16ad12540',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('9bd91e3d240dbab1d9ea','CANCELLED','build',NULL,NULL,NULL,NULL,NULL,NULL,NULL,1798191784000,1798191784000,NULL,NULL,NULL,NULL,0,'builds',NULL,NULL,NULL,NULL,NULL,1001,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798191784000,'null',NULL,NULL,0,'enginehouse','4d5c97ff-361e-41ec-beb9-50bf3d33ba0a',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('ebc19dc17e1a46abcc3d','ENQUEUED','build',NULL,NULL,NULL,NULL,NULL,NULL,NULL,1798191784000,1798191784000,NULL,NULL,NULL,NULL,0,'builds',NULL,NULL,NULL,NULL,NULL,1001,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'enginehouse','14c628e1-b80b-4046-bcba-f6fe8fc06826',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
COMMIT;
