"""Moving conversations in and out: from other stores, and as JSON Lines."""
