-- Put another text in a message's place. Takes effect once.
-- Keys:      the list that has the message
-- Arguments: list, old, new
-- Reply:     {count}
if redis.call('LINSERT', A.list, 'BEFORE', A.old, A.new) <= 0 then return {count = 0} end
return {count = redis.call('LREM', A.list, 1, A.old)}
