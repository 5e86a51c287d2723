-- Of a stored video, only a clip is read.
ALTER TABLE _splits ADD COLUMN read_share DOUBLE DEFAULT 1;
