"""The only code that runs beside a submission. The referee believes nothing that it says."""
