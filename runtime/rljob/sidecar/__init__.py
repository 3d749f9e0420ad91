"""The process beside each vLLM server, which loads its adapters and proxies all its traffic."""
