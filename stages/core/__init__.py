"""Errors, records, events and step specifications. Luigi's process imports these too."""
