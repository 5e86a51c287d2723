-- Of a stored video, only a clip is read.
ALTER TABLE _splits ADD COLUMN read_share DOUBLE DEFAULT 1;

-- Deviation ÷ mean among samples whose files are of about one size.
ALTER TABLE _splits ADD COLUMN bytes_residual DOUBLE;
ALTER TABLE _splits ADD COLUMN cpu_residual DOUBLE;
