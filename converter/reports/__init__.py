"""The report formats that several commands share."""
