-- The replicas that use the store. Each has a field that holds the time at which it ends, and its record.
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local own, record, span = ARGV[2], ARGV[3], tonumber(ARGV[4])

-- Renews a replica's entry, or ends it with a span of 0. Returns the records of those that have not ended.
redis.call('HSET', key, 'format', '1', own, string.format('%.0f ', now + span) .. record)
local fields, records = redis.call('HGETALL', key), {}
for i = 1, #fields, 2 do
  if fields[i] ~= 'format' then
    local ends, rest = string.match(fields[i + 1], '^(%d+) (.*)$')
    if ends and tonumber(ends) > now then
      records[#records + 1] = rest
    else
      redis.call('HDEL', key, fields[i])
    end
  end
end
return records
