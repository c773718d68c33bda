"""The parts of the commands: shapes, measuring, tuning and reports."""
