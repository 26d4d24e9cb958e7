BEGIN TRANSACTION;
CREATE TABLE winners (fixed, elastic, target, op, sizes, kernel, digest, binary, us, default_us, best_binary, best_binary_digest, rivals, PRIMARY KEY (target, op, fixed, elastic)) WITHOUT ROWID;
INSERT INTO "winners" VALUES('n=16 k=32 bias=1',8,'sm_90/H100 80GB HBM3/132','gemm','m=8 n=16 k=32 bias=1','gemm.x','12e45678','0123',1.5,2.25,'','','');
COMMIT;
PRAGMA user_version = 1;
