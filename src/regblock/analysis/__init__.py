"""Studies generated code: spill audits, reports on register tiles, and tuning."""
