"""What a gateway's workers share: the keys' counts and stored responses, in memory or in Redis."""
