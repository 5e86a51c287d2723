-- Deviation ÷ mean among samples whose files are of about one size.
ALTER TABLE _splits ADD COLUMN bytes_residual DOUBLE;
ALTER TABLE _splits ADD COLUMN cpu_residual DOUBLE;
