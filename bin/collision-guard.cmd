@echo off
rem The command line for PowerShell and cmd. Claude Code puts this folder on their PATH.
setlocal
for %%F in ("%~dp0..") do set "CLAUDE_PLUGIN_ROOT=%%~fF"
set "PYTHON=%COLLISION_GUARD_PYTHON%"
if defined PYTHON goto run
set "PYTHON=python"
python -c "" >nul 2>nul || set "PYTHON=py"
:run
"%PYTHON%" -IS "%CLAUDE_PLUGIN_ROOT%\hooks\start.py" %*
exit /b %ERRORLEVEL%
