"""The headers that tokenpace adds to a Celery message."""

# The lane, model, endpoint and customer, so that the channel need not open the body. It is not sent.
FLOW = "tokenpace_flow"
# The same in every copy of one message, and different when a task id is used again.
PUBLICATION = "tokenpace_publication"
# A fingerprint of the request, the customer and the endpoint. The task's result carries it under the same name.
REQUEST = "tokenpace_request"
# Marks the task's result as its customer's, under the same name, so that an erasure finds it.
CUSTOMER = "tokenpace_customer"
# The fingerprint that a later task of a chain or chord is to have, since its arguments are not yet known.
LINK = "tokenpace_link"
# Those fingerprints by task id, on the first task. It is not sent.
LINKS = "tokenpace_links"
# On a later task: when its chain was sent, by the fleet's steady clock. An erasure since then stops it.
BEGAN = "tokenpace_began"
# The marks of the customers whose later tasks this message carries. It is not sent.
LINKED = "tokenpace_linked"
# On a later task whose customer has been erased, in place of its arguments.
ERASED = "tokenpace_erased"
# The endpoint that the sender's settings name.
ENDPOINT = "tokenpace_endpoint"
# The further endpoints that they name, if any.
ENDPOINTS = "tokenpace_endpoints"
# When the task's deadline is, by the fleet's steady clock.
DEADLINE = "tokenpace_deadline"
# Messages of one customer that differ in it take turns, as two bulk runs do.
SHARE = "tokenpace_share"
# Which plans the sender's file has, and when it was saved.
POLICY = "tokenpace_policy"
# When a countdown ends and when the task expires, by the fleet's steady clock.
TIMES = "tokenpace_times"
