"""``tq.profile``, ``tq.verify`` and ``tq.compare``, which run a model and leave no trace."""
