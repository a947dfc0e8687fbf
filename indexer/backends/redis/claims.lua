-- The claims of all replicas, numbered from `first` to before `next`. Each starts with the time of its end.
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local record, span, most_bytes, least_bytes = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])

if not format then
  redis.call('HSET', key, 'format', '1', 'generation', ARGV[2], 'first', 0, 'next', 0, 'bytes', 0)
end
local entry = string.format('%.0f ', now + span) .. record
local number = redis.call('HINCRBY', key, 'next', 1) - 1
redis.call('HSET', key, number, entry)
local bytes = redis.call('HINCRBY', key, 'bytes', math.max(#entry, least_bytes))

-- A few at a time, so that the first claim after a burst is not slow. Room is always made in full.
local first = tonumber(redis.call('HGET', key, 'first'))
local stop = first + 16
while first < number and (first < stop or bytes > most_bytes) do
  local oldest = redis.call('HGET', key, first)
  if bytes <= most_bytes and tonumber(string.match(oldest, '^%d+')) > now then
    break
  end
  redis.call('HDEL', key, first)
  bytes = redis.call('HINCRBY', key, 'bytes', -math.max(#oldest, least_bytes))
  first = redis.call('HINCRBY', key, 'first', 1)
end
return {redis.call('HGET', key, 'generation'), number}
