"""`triton-gateway check`: does a live deployment behave as the gateway assumes?"""
