"""Population-based training (Jaderberg et al. 2017). Only a run with `pbt_rounds` imports this."""
