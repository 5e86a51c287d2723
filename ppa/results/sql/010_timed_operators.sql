ALTER TABLE _forecasts ADD COLUMN measured_share DOUBLE DEFAULT 0;
