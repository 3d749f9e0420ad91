"""Generates the CRD and the field reference from the API's models."""
