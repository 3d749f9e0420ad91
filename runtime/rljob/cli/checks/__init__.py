"""What `validate` and `submit` find out about a job before it runs."""
