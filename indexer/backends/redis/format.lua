-- The start of every script. Each touches one key, a hash, and leaves it alone unless it has our format.
local key, verb = KEYS[1], ARGV[1]
local format = redis.call('HGET', key, 'format')
if format ~= '1' and (format or redis.call('EXISTS', key) == 1) then
  return redis.error_reply('FORMAT ' .. (format or 'none'))
end

