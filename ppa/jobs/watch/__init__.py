"""`ppa watch`: recording a running job's steps and system use, and diagnosing them."""
