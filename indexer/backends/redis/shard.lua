-- One shard. A field of 8 bytes is a block key, and its value a holder set: groups of 4 bytes, each
-- a slot divided by 16 and then a bit for each of those 16 slots, in rising order.
-- A slot that is in use has a stamp. Every write names the stamp that it expects, and sets the next.
local function stamp_field(slot)
  return string.format('token%07d', slot)
end

local function with_slot(holders, slot, is_holder)
  local group, mask = math.floor(slot / 16), bit.lshift(1, slot % 16)
  local start, stop, bits = #holders + 1, #holders + 1, 0
  for at = 1, #holders, 4 do
    local found, found_bits = struct.unpack('<HH', holders, at)
    if found >= group then
      start, stop = at, at
      if found == group then
        stop, bits = at + 4, found_bits
      end
      break
    end
  end
  bits = is_holder and bit.bor(bits, mask) or bit.band(bits, bit.bnot(mask))
  return holders:sub(1, start - 1) .. (bits > 0 and struct.pack('<HH', group, bits) or '') .. holders:sub(stop)
end

-- Passes each field's holder set through `change`, once for each distinct set.
local function rewrite(fields, values, change)
  local changed, kept, gone, num_kept = {}, {}, {}, 0
  for i = 1, #fields do
    local old = values[i] or ''
    local new = changed[old]
    if not new then
      new = change(old)
      changed[old] = new
    end
    if new == '' then
      if old ~= '' then
        gone[#gone + 1] = fields[i]
      end
    elseif new ~= old then
      kept[num_kept + 1], kept[num_kept + 2], num_kept = fields[i], new, num_kept + 2
    end
  end
  if #gone > 0 then
    redis.call('HDEL', key, unpack(gone))
  end
  if num_kept > 0 then
    redis.call('HSET', key, unpack(kept))
  end
end

local function apply(packed, slot, is_holder)
  if #packed > 0 then
    local fields, sub = {}, string.sub
    for i = 1, #packed / 8 do
      fields[i] = sub(packed, 8 * i - 7, 8 * i)
    end
    rewrite(fields, redis.call('HMGET', key, unpack(fields)), function(holders)
      return with_slot(holders, slot, is_holder)
    end)
  end
end

local function open(slot, stamp, identity)
  if not format then
    redis.call('HSET', key, 'format', '1', 'id', identity, 'slots', 0)
  end
  if slot >= tonumber(redis.call('HGET', key, 'slots')) then
    redis.call('HSET', key, 'slots', slot + 1)
  end
  redis.call('HSET', key, stamp_field(slot), stamp)
end

-- Opens the lowest free slot from ARGV[2] on. Gives up after a few, and says where to go on.
if verb == 'allot' then
  local first, stamp = tonumber(ARGV[2]), ARGV[3]
  for slot = first, first + 511 do
    local found = redis.call('HGET', key, stamp_field(slot))
    if not found or found == stamp then
      open(slot, stamp, ARGV[4])
      return {1, slot}
    end
  end
  return {0, first + 512}
end

-- Returns the shard's identity, or nothing if the stamp is not the expected one. An empty stamp is none.
if verb == 'write' then
  local slot, expected, stamp = tonumber(ARGV[2]), ARGV[3], ARGV[4]
  local found = redis.call('HGET', key, stamp_field(slot)) or ''
  if found ~= stamp then
    if found ~= expected then
      return false
    elseif stamp == '' then
      redis.call('HDEL', key, stamp_field(slot))
    elseif expected == '' then
      open(slot, stamp, ARGV[5])
    else
      apply(ARGV[6], slot, false)
      apply(ARGV[5], slot, true)
      redis.call('HSET', key, stamp_field(slot), stamp)
    end
  end
  return redis.call('HGET', key, 'id')
end

-- Takes slots out of the next few blocks. Returns the cursor, or nothing if a slot has changed hands.
if verb == 'sweep' then
  local cursor, count, mark, masks = ARGV[2], ARGV[3], ARGV[4], {}
  for i = 5, #ARGV do
    local slot = tonumber(ARGV[i])
    if (redis.call('HGET', key, stamp_field(slot)) or ''):sub(1, #mark) ~= mark then
      return false
    end
    local group = math.floor(slot / 16)
    masks[group] = bit.bor(masks[group] or 0, bit.lshift(1, slot % 16))
  end
  local page, fields, values = redis.call('HSCAN', key, cursor, 'COUNT', count), {}, {}
  local function without_slots(holders)
    local groups = {}
    for at = 1, #holders, 4 do
      local group, bits = struct.unpack('<HH', holders, at)
      bits = bit.band(bits, bit.bnot(masks[group] or 0))
      if bits > 0 then
        groups[#groups + 1] = struct.pack('<HH', group, bits)
      end
    end
    return table.concat(groups)
  end
  for i = 1, #page[2], 2 do
    if #page[2][i] == 8 then
      fields[#fields + 1], values[#fields + 1] = page[2][i], page[2][i + 1]
    end
    -- A small hash comes whole, whatever the count, and `unpack` takes only a few thousand values.
    if #fields == 2048 or i + 1 == #page[2] then
      rewrite(fields, values, without_slots)
      fields, values = {}, {}
    end
  end
  return page[1]
end
