"""The precision tuner: the fastest or smallest mix of precisions that stays within an error budget."""
